// Row-wise softmax, cross-entropy and attention's masked softmax. The threads along x share a row.

#define EACH_COLUMN(column, count) \
  for (Index column = threadIdx.x; column < (count); column += blockDim.x)

DEVICE float row_sum(float x) { return across_row<float, Add<float>>(x); }

struct Exponentials {
  float largest;
  float excess;  // sum(exp(x - largest)) - 1
};

/// Visits this thread's columns, padded with minus infinity, with 8 loads in flight.
template <class X, class Visit>
DEVICE void each_in_row(X x, Index count, Visit visit) {
  for (Index first = threadIdx.x; first < count; first += 8 * blockDim.x) {
    float some[8];
    UNROLLED(j, 8) some[j] = first + j * blockDim.x < count ? x[first + j * blockDim.x] : -INFINITE;
    UNROLLED(j, 8) visit(some[j]);
  }
}

template <class X>
DEVICE Exponentials exponentials_of(X x, Index count) {
  float largest = -INFINITE;
  each_in_row(x, count, [&](float seen) { largest = Max(largest, seen); });
  largest = across_row<float, Max<float>>(largest);
  // The largest terms are exactly 1. Summed apart, they do not swallow the small ones.
  float ones = 0, others = 0;
  each_in_row(x, count, [&](float seen) {
    const float power = Exp(seen - largest);
    ones += power == 1 ? 1.0F : 0.0F;
    others += power == 1 ? 0.0F : power;
  });
  ones = row_sum(ones);
  return {largest, (ones - 1) + row_sum(others)};
}

template <bool kLogarithm, class X, class Y>
DEVICE void softmax(X x, Y y, Index rows, Index length) {
  const Index row = row_number(), count = row < rows ? length : 0;
  x = x.from(row * count);
  y = y.from(row * count);
  const Exponentials all = exponentials_of(x, count);
  const float term = kLogarithm ? Log1p(all.excess) : 1 / (1 + all.excess);
  EACH_COLUMN(i, count) {
    const float shifted = x[i] - all.largest;
    y.set(i, kLogarithm ? shifted - term : Exp(shifted) * term);
  }
}

template <class X, class Labels, class Y>
DEVICE void cross_entropy(X x, Labels labels, Y loss, Y log_sum_exp, Index rows, Index length) {
  const Index row = row_number(), count = row < rows ? length : 0;
  x = x.from(row * count);
  const Exponentials all = exponentials_of(x, count);
  if (row >= rows || threadIdx.x != 0) return;
  const float rest = Log1p(all.excess);
  loss.set(row, (all.largest - x[clamped(labels[row], length)]) + rest);
  log_sum_exp.set(row, all.largest + rest);
}

/// Attention's parameters. `fill` is a masked key's score, and `ratio` the dropout rate.
struct Scoring {
  Index first_row, rows, keys;
  float scale, fill;
  bool zero_if_undefined;
  Int64 random_key;
  float ratio;

  DEVICE float dropped(float x, Index row, Index key) const {
    if (ratio == 0) return x;
    const bool is_kept = Random(random_key, UInt64(first_row + row) * keys + key) >= ratio;
    return is_kept ? x * (1 / (1 - ratio)) : 0.0F;
  }
};

/// Unfused attention. Overwrites Q K^T in `scores` with S = (visible ? scale * Q K^T : fill) +
/// bias, and writes dropout(P), where P = softmax(S). The backward pass takes dO V^T in `arriving`,
/// and also writes the gradient of Q K^T. Results may alias their sources. `visible(row, key)` and
/// `bias(row, key)` load, and `for_bias(row, key, x)` stores the bias's gradient.
template <bool kBackwards, class Visible, class Bias, class ForBias, class Wide, class Result>
DEVICE void attend(Scoring job, Visible visible, Bias bias, ForBias for_bias, Wide scores,
                   Result probabilities, Wide arriving, Result score_gradients) {
  const Index own = row_number(), count = own < job.rows ? job.keys : 0;
  const Index row = job.first_row + own, start = own * count;
  const auto dropped = [&](float x, Index key) { return job.dropped(x, own, key); };
  float largest = -INFINITE, total = 0, mean = 0;
  EACH_COLUMN(i, count) {
    const float score = Select(visible(row, i), scores[start + i] * job.scale, job.fill);
    scores.set(start + i, score + bias(row, i));
    largest = Max(largest, scores[start + i]);
  }
  largest = across_row<float, Max<float>>(largest);
  EACH_COLUMN(i, count) {
    const float power = Exp(scores[start + i] - largest);
    total += power;
    if (kBackwards) mean += power * dropped(arriving[start + i], i);
  }
  const float inverse = 1 / row_sum(total);
  if (kBackwards) mean = row_sum(mean) * inverse;
  const bool is_zero = job.zero_if_undefined && inverse != inverse;
  EACH_COLUMN(i, count) {
    const float share = Exp(scores[start + i] - largest) * inverse;
    probabilities.set(start + i, is_zero ? 0 : dropped(share, i));
    if (!kBackwards) continue;
    const float slope = (dropped(arriving[start + i], i) - mean) * share;
    for_bias(row, i, is_zero ? 0 : slope);
    score_gradients.set(start + i, is_zero || visible(row, i) == 0 ? 0 : slope * job.scale);
  }
}
