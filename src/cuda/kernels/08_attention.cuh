// Attention in the style of FlashAttention (Dao et al., 2022), in tiles of 64 queries by 64 keys
// whose scores stay in registers. A block of four warps owns 64 queries of one head and loops over
// its keys, or the reverse for dK and dV. P is the softmax of the scores S, and `arriving` is dO.

/// One head of an operand or result. If it is packed, its rows can be moved 16 bytes at a time.
template <class Values, bool kIsPacked>
struct Head {
  Values values;
  Index rows, width, pitch, step;  // The last two are the row and column strides.
};

/// Loops over a thread's accumulators: element i of fragment n, in the thread's row i / 2.
#define EACH_SUM(groups) UNROLLED(n, groups) UNROLLED(i, 4)
DEVICE Index row_of_sum(int half) { return threadIdx.y * 16 + threadIdx.x / 4 + half * 8; }
DEVICE Index column_of_sum(int n, int i) { return n * 8 + threadIdx.x % 4 * 2 + i % 2; }

template <class Type, int kWidth>
struct Tile {
  using T = typename Type::Stored;
  static constexpr int kPack = 16 / sizeof(T), kPacks = kWidth / kPack;
  alignas(16) T at[64][kWidth + kPack];

  /// Loads 64 rows from `first` on, padded with zeros.
  template <class Values, bool kIsPacked>
  DEVICE void load(const Head<Values, kIsPacked>& head, Index first) {
    const int own = threadIdx.y * 32 + threadIdx.x, column = own % kPacks * kPack;
    UNROLLED(turn, kPacks / 2) {
      const int line = own / kPacks + turn * (128 / kPacks);
      const Index row = first + line;
      Pack<T, kPack> some{};
      if constexpr (kIsPacked) {
        if (row < head.rows && column < head.width)
          some = head.values.template pack<kPack>(row * head.pitch + column);
      } else {
        UNROLLED(j, kPack) {
          if (row >= head.rows || column + j >= head.width) continue;
          const Index index = row * head.pitch + (column + j) * head.step;
          some.at[j] = sizeof(T) == 4 ? T(head.values[index]) : T(head.values.raw(index));
        }
      }
      reinterpret_cast<Pack<T, kPack>&>(at[line][column]) = some;
    }
  }

  /// products[16, 64] = this warp's 16 rows * other^T
  DEVICE void times(const Tile& other, float (&products)[8][4]) const {
    EACH_SUM(8) products[n][i] = 0;
    add_row_products<Type, kWidth>(products, at + threadIdx.y * 16, other.at);
  }
};

template <int kGroups, class Values, bool kIsPacked>
DEVICE void store_sums(const float (&sums)[kGroups][4], const Head<Values, kIsPacked>& head,
                       Index first) {
  EACH_SUM(kGroups) {
    const Index row = first + row_of_sum(i / 2), column = column_of_sum(n, i);
    if (row >= head.rows || column >= head.width) continue;
    if constexpr (!kIsPacked) {
      head.values.set(row * head.pitch + column * head.step, sums[n][i]);
    } else if (i % 2 == 0) {
      head.values.set_lanes(row * head.pitch + column, Pack<float, 2>{sums[n][i], sums[n][i + 1]});
    }
  }
}

DEVICE UInt64 either(UInt64 a, UInt64 b) { return a | b; }

/// Sets a flag for each tile of keys that the 64 queries from `first` on give no weight, as under a
/// causal, padding or sliding mask. A query that sees no key at all spreads its weight over the
/// hidden ones, and then no flag is set. The block has 256 threads along x.
template <class Flags, class Visible, class Bias, class ForBias>
DEVICE void find_hidden_tiles(Scoring job, Index first, Flags flags, Visible visible, Bias bias,
                              ForBias) {
  constexpr float kHidden = -1e30F, kSeen = -1e20F;
  UInt64 seeing = 0;  // A bit for each query.
  for (Index start = 0; start < job.keys; start += 64) {
    const Index key = Min(Index(start + threadIdx.x % 64), job.keys - 1);
    UInt64 matters = 0;
    UNROLLED(turn, 16) {
      const int own = threadIdx.x / 64 * 16 + turn;
      const Index query = Min(first + own, job.rows - 1);
      const float added = (visible(query, key) != 0 ? 0 : job.fill) + bias(query, key);
      matters |= !(added <= kHidden);
      seeing |= UInt64(added > kSeen) << own;
    }
    matters = across_row<UInt64, either>(matters);
    if (threadIdx.x == 0) flags.set(start / 64, !matters);
  }
  if (across_row<UInt64, either>(seeing) == ~UInt64(0) || threadIdx.x != 0) return;
  for (Index start = 0; start < job.keys; start += 64) flags.set(start / 64, 0);
}

/// `visible(query, key)` and `bias(query, key)` load for this head, and `for_bias(query, key, x)`
/// stores the bias's gradient. `is_hidden(query, key)` is the flag of that tile.
template <class Type, int kWidth, class Visible, class Bias, class ForBias, class IsHidden>
struct Attention {
  using Rows = Tile<Type, kWidth>;
  Scoring job;
  Index first;  // The first query or key that the block owns.
  Visible visible;
  Bias bias;
  ForBias for_bias;
  IsHidden is_hidden;

  DEVICE bool shows(Index query, Index key) const {
    return visible(Min(query, job.rows - 1), Min(key, job.keys - 1)) != 0;
  }
  DEVICE float score(float product, Index query, Index key) const {
    const float own = (shows(query, key) ? product * job.scale : job.fill) +
                      bias(Min(query, job.rows - 1), Min(key, job.keys - 1));
    return key < job.keys ? own : -INFINITE;
  }
  /// 1 / total, or 0 for a query whose probabilities must all be 0, whatever its exponentials are.
  DEVICE float inverse_of(float total) const {
    return job.zero_if_undefined && !(total > 0) ? 0 : 1 / total;
  }

  /// Online softmax: the maximum and the sum over the keys so far, for a thread's two queries.
  struct Running {
    float largest[2] = {-INFINITE, -INFINITE}, total[2] = {};
    DEVICE float base(int half) const { return largest[half] == -INFINITE ? 0 : largest[half]; }
  };

  /// Turns Q K^T into exp(S - running maximum). Earlier sums must be rescaled by `factors`.
  DEVICE void exponentiate(float (&x)[8][4], Index first_key, Running& running,
                           float (&factors)[2]) const {
    UNROLLED(half, 2) factors[half] = running.largest[half];
    EACH_SUM(8) {
      x[n][i] = score(x[n][i], first + row_of_sum(i / 2), first_key + column_of_sum(n, i));
      running.largest[i / 2] = fmaxf(running.largest[i / 2], x[n][i]);
    }
    across_lanes<float, Max<float>>(running.largest, 1, 4);
    UNROLLED(half, 2)
    running.total[half] *= factors[half] = __expf(factors[half] - running.base(half));
    EACH_SUM(8) running.total[i / 2] += x[n][i] = __expf(x[n][i] - running.base(i / 2));
  }

  /// Loads two tiles after all threads are done with the last ones.
  template <class A, class B>
  static DEVICE void advance(Rows* tiles, const A& a, const B& b, Index start) {
    __syncthreads();
    tiles[0].load(a, start);
    tiles[1].load(b, start);
    __syncthreads();
  }

  template <class Q, class K, class V, class Y>
  DEVICE void forward(Q query, K key, V value, Y result) const {
    Rows* const tiles = reinterpret_cast<Rows*>(shared_memory());
    tiles[2].load(query, first);
    Running running;
    float sums[kWidth / 8][4] = {}, x[8][4], factors[2];
    for (Index start = 0; start < job.keys; start += 64) {
      if (is_hidden(first, start)) continue;
      advance(tiles, key, value, start);
      tiles[2].times(tiles[0], x);
      exponentiate(x, start, running, factors);
      EACH_SUM(8)
      x[n][i] = job.dropped(x[n][i], first + row_of_sum(i / 2), start + column_of_sum(n, i));
      EACH_SUM(kWidth / 8) sums[n][i] *= factors[i / 2];
      add_mixed_rows<Type, kWidth>(sums, x, tiles[1].at);
    }
    across_lanes<float, Add<float>>(running.total, 1, 4);
    UNROLLED(half, 2) factors[half] = inverse_of(running.total[half]);
    EACH_SUM(kWidth / 8) sums[n][i] = factors[i / 2] == 0 ? 0 : sums[n][i] * factors[i / 2];
    store_sums(sums, result, first);
  }

  /// Recomputes four floats for each query: max(S), 1 / sum(exp(S - max)), D = sum(P * dP), and an
  /// unused one.
  template <class Q, class K, class V, class G, class Summaries>
  DEVICE void summarize(Q query, K key, V value, G arriving, Summaries summaries) const {
    Rows* const tiles = reinterpret_cast<Rows*>(shared_memory());
    tiles[2].load(query, first);
    tiles[3].load(arriving, first);
    Running running;
    float means[2] = {}, x[8][4], y[8][4], factors[2];
    for (Index start = 0; start < job.keys; start += 64) {
      if (is_hidden(first, start)) continue;
      advance(tiles, key, value, start);
      tiles[2].times(tiles[0], x);
      exponentiate(x, start, running, factors);
      tiles[3].times(tiles[1], y);
      UNROLLED(half, 2) means[half] *= factors[half];
      EACH_SUM(8)
      means[i / 2] = fmaf(
          x[n][i], job.dropped(y[n][i], first + row_of_sum(i / 2), start + column_of_sum(n, i)),
          means[i / 2]);
    }
    across_lanes<float, Add<float>>(running.total, 1, 4);
    across_lanes<float, Add<float>>(means, 1, 4);
    UNROLLED(half, 2) {
      const float inverse = inverse_of(running.total[half]);
      const Index row = first + row_of_sum(half);
      if (row < job.rows && threadIdx.x % 4 == 0)
        summaries.set_lanes(4 * (job.first_row + row),
                            Pack<float, 4>{running.base(half), inverse, means[half] * inverse, 0});
    }
  }

  /// With dS = P * (dP - D), computes dK = scale * dS^T Q and dV = P^T dO for the block's keys, or
  /// else dQ = scale * dS K for its queries.
  template <bool kForKeys, class Q, class K, class V, class G, class Summaries, class Y, class Z>
  DEVICE void backward(Q query, K key, V value, G arriving, Summaries summaries, Y result,
                       Z for_values) const {
    Rows* const tiles = reinterpret_cast<Rows*>(shared_memory());
    kForKeys ? tiles[2].load(key, first) : tiles[2].load(query, first);
    kForKeys ? tiles[3].load(value, first) : tiles[3].load(arriving, first);
    float sums[kWidth / 8][4] = {}, value_sums[kWidth / 8][4] = {}, x[8][4], y[8][4];
    for (Index start = 0; start < (kForKeys ? job.rows : job.keys); start += 64) {
      if (kForKeys ? is_hidden(start, first) : is_hidden(first, start)) continue;
      kForKeys ? advance(tiles, query, arriving, start) : advance(tiles, key, value, start);
      tiles[2].times(tiles[0], x);
      tiles[3].times(tiles[1], y);
      EACH_SUM(8) {
        const Index own = first + row_of_sum(i / 2), other = start + column_of_sum(n, i);
        const Index row = kForKeys ? other : own, column = kForKeys ? own : other;
        const auto summary =
            summaries.template lanes<4>(4 * (job.first_row + Min(row, job.rows - 1)));
        const float share = __expf(score(x[n][i], row, column) - summary.at[0]) * summary.at[1];
        const float kept = job.dropped(1, row, column);
        const bool counts = row < job.rows && summary.at[1] != 0;
        x[n][i] = counts ? share * kept : 0;
        const float slope = counts ? (y[n][i] * kept - summary.at[2]) * share : 0;
        if (!kForKeys && row < job.rows && column < job.keys) for_bias(row, column, slope);
        y[n][i] = shows(row, column) ? slope * job.scale : 0;
      }
      add_mixed_rows<Type, kWidth>(sums, y, tiles[0].at);
      if constexpr (kForKeys) add_mixed_rows<Type, kWidth>(value_sums, x, tiles[1].at);
    }
    store_sums(sums, result, first);
    if constexpr (kForKeys) store_sums(value_sums, for_values, first);
  }
};

template <class Type, int kWidth, class... Masks>
DEVICE Attention<Type, kWidth, Masks...> attention(Scoring job, Index first, Masks... masks) {
  return {job, first, masks...};
}
