// Softmax, cross-entropy and attention's shares. The threads along x share a row.

#define EACH_COLUMN(column, count) \
  for (Index column = threadIdx.x; column < (count); column += blockDim.x)

DEVICE float row_sum(float x) { return across<true, float, Add<float>>(x); }

struct Exponentials {
  float largest;
  float excess;  // Of the sum of the exponentials of the rest, over 1.
};

template <class X>
DEVICE Exponentials exponentials_of(X x, Index count) {
  float largest = -INFINITE;
  EACH_COLUMN(i, count) largest = Max(largest, x[i]);
  largest = across<true, float, Max<float>>(largest);
  // The largest terms are exactly 1. Summed apart, they do not swallow the small ones.
  float ones = 0, others = 0;
  EACH_COLUMN(i, count) {
    const float power = Exp(x[i] - largest);
    (power == 1 ? ones : others) += power;
  }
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

struct Scoring {
  Index first_row, rows, keys;
  float scale, fill;
  bool zero_if_undefined;
  Int64 random_key;
  float ratio;
};

/// From the products of queries and keys in `scores`, which it overwrites, the shares after
/// dropout. Backwards, from the shares' gradients in `arriving`, also those of the products. The
/// results may lie where their sources do. `visible` and `bias` take a row and a key.
template <bool kBackwards, class Visible, class Bias, class Wide, class Result>
DEVICE void attend(Scoring job, Visible visible, Bias bias, Wide scores, Result shares,
                   Wide arriving, Result slopes) {
  const Index own = row_number(), count = own < job.rows ? job.keys : 0;
  const Index row = job.first_row + own, start = own * count;
  const auto dropped = [&](float x, Index key) {
    if (job.ratio == 0) return x;
    const bool is_kept = Random(job.random_key, UInt64(row) * job.keys + key) >= job.ratio;
    return is_kept ? x * (1 / (1 - job.ratio)) : 0.0F;
  };
  float largest = -INFINITE, total = 0, mean = 0;
  EACH_COLUMN(i, count) {
    const float score = Select(visible(row, i), scores[start + i] * job.scale, job.fill);
    scores.set(start + i, score + bias(row, i));
    largest = Max(largest, scores[start + i]);
  }
  largest = across<true, float, Max<float>>(largest);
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
    shares.set(start + i, is_zero ? 0 : dropped(share, i));
    if (!kBackwards) continue;
    const float slope = (dropped(arriving[start + i], i) - mean) * share * job.scale;
    slopes.set(start + i, is_zero || visible(row, i) == 0 ? 0 : slope);
  }
}
