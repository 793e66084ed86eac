// The GEMM microkernel for vector units, under matmul and convolution: C[M, N] (+)= A[M, K] * B[K,
// N]. As in BLIS, it keeps an MR x NR tile of C in registers, and for each k adds the outer product
// of a column of A and a row of B. It uses float32 FMA, or with `kPairs` the AVX512-BF16 dot
// product. Prefetches for the caller's next block are spread through the K loop.
#include "cpu/simd/targets.hpp"

#define HWY_TARGET_INCLUDE "cpu/simd/microkernel.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace onnxgrad::cpu::HWY_NAMESPACE {

// MR, and NR in vectors: as many accumulators as fit beside one row of B, in 16 or 32 registers.
// kPanel is NR in floats.
constexpr int kRowsAtOnce = 6;
constexpr int kVectorsAtOnce = kHasManyRegisters ? 4 : 2;
constexpr int64_t kPanel = kVectorsAtOnce * kLanes;

/// The cache lines that tiles prefetch, spread evenly over their K loops. Issued all at once, the
/// prefetches would stall the core.
struct Requests {
  // The unroll factor of the K loop, and the most cache lines in the list.
  static constexpr int64_t kRound = 4, kMost = 384;
  std::array<uintptr_t, kMost + Prefetcher::kSlack> lines;
  // In 16.16 fixed point: the tile's first index into `lines`, and how far each k advances it.
  uint64_t place, pace;
};

/// sum += a * b, for an element of A that is used only once. AVX-512 broadcasts it from memory
/// within the FMA.
HWY_INLINE void multiply_add_once(const float& a, Vector b, Vector& sum) {
#if HWY_TARGET == HWY_AVX3
  asm("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sum.raw) : "v"(b.raw), "m"(a));
#else
  multiply_add(splat(a), b, sum);
#endif
}

/// How a tile addresses its operands. Strided takes any strides. Gapless is the fast path, where A
/// is contiguous along K and B's rows follow each other. Placed reads A through `a_places`.
enum class Walk : uint8_t { Strided, Contiguous, Placed };

/// Computes kRowCount rows by kVectors vectors of C. A tile that is wider than kVectorsAtOnce spans
/// several packed panels of B.
template <bool kPairs, int kRowCount, int kVectors, Walk kWalk>
HWY_NOINLINE void multiply_tile(const MicrokernelArgs& job, int64_t first_row, const float* b,
                                float* c, const Requests& requests) {
  constexpr bool kGapless = kWalk == Walk::Contiguous, kPlaced = kWalk == Walk::Placed;
  const int64_t depth_stride = kWalk == Walk::Strided ? job.a_depth_stride : 1;
  const int64_t ldb = kGapless || job.ldb == 0 ? std::min(kVectors * kLanes, kPanel) : job.ldb;
  const int64_t panel_size = kPanel * std::max(job.k, job.b_depth);
  const int32_t* const depths = job.a_places.depths;
  const float* rows_of_a[kRowCount];
#pragma GCC unroll 6
  for (int row = 0; row < kRowCount; ++row) {
    conceal(rows_of_a[row] = job.a + (kPlaced ? job.a_places.rows[first_row + row]
                                              : (first_row + row) * job.a_row_stride));
  }
  int64_t along_a = 0;
  Vector sums[kRowCount * kVectors];
  const auto each_sum = [&](const auto& visit) ONNXGRAD_LAMBDA {
    float* target = c;
    const int64_t pitch = job.ldc;
#pragma GCC unroll 6
    for (int row = 0; row < kRowCount; ++row) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) visit(sums[row * kVectors + v], target + v * kLanes);
      conceal(target += pitch);
    }
  };
  each_sum([](Vector& sum, float* target) ONNXGRAD_LAMBDA {
    sum = splat(0);
    Prefetcher::fetch(reinterpret_cast<uintptr_t>(target), Prefetcher::ToL1Exclusive);
  });
  const auto step = [&]() ONNXGRAD_LAMBDA {
    const int64_t at = kPlaced ? depths[along_a] : along_a;
    Vector row_of_b[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v)
      row_of_b[v] = load(b + v / kVectorsAtOnce * panel_size + v % kVectorsAtOnce * kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < kRowCount; ++row) {
      if constexpr (kVectors == 1 && !kPairs) {
        multiply_add_once(rows_of_a[row][at], row_of_b[0], sums[row]);
        continue;
      }
      const Vector factor = splat(rows_of_a[row][at]);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v)
        multiply_add<kPairs>(factor, row_of_b[v], sums[row * kVectors + v]);
    }
    along_a += depth_stride;
    b += ldb;
    if constexpr (!kGapless) conceal(along_a), conceal(b);
  };
  // The loop is unrolled if one prefetch for every kRound steps of K is enough.
  const uint64_t pace = requests.pace;
  uint64_t place = requests.place;
  int64_t left = job.k;
  if (pace * Requests::kRound <= 65536) {
    for (; left >= Requests::kRound; left -= Requests::kRound, place += pace * Requests::kRound) {
      Prefetcher::fetch(requests.lines[place >> 16]);
#pragma GCC unroll 4
      for (int i = 0; i < Requests::kRound; ++i) step();
      conceal(along_a);
    }
  }
#pragma GCC unroll 1
  for (; left > 0; --left, place += pace) {
    Prefetcher::fetch(requests.lines[place >> 16]);
    step();
  }
  conceal(c);
  if (job.accumulate) {
    each_sum([](Vector& sum, float* target) ONNXGRAD_LAMBDA { sum = hn::Add(sum, load(target)); });
  }
  each_sum([](Vector& sum, float* target) ONNXGRAD_LAMBDA { store(sum, target); });
}

/// `multiply_tile` for every size up to MR x NR, indexed by [rows - 1, vectors - 1].
template <bool kPairs, Walk kWalk, int... kIndex>
constexpr auto all_tiles(std::integer_sequence<int, kIndex...> /*indices*/) {
  return std::array{
      multiply_tile<kPairs, kIndex / kVectorsAtOnce + 1, kIndex % kVectorsAtOnce + 1, kWalk>...};
}

template <bool kPairs>
void multiply(const MicrokernelArgs& job) {
  constexpr auto kKinds = std::make_integer_sequence<int, kRowsAtOnce * kVectorsAtOnce>();
  static constexpr auto kStrided = all_tiles<kPairs, Walk::Strided>(kKinds);
  static constexpr auto kPlaced = all_tiles<false, Walk::Placed>(kKinds);
  const auto& tiles = job.a_places.rows != nullptr ? kPlaced : kStrided;
  // With a short K, several tiles share one prefetch list, since making a list costs as much as
  // computing such a tile.
  const auto depth = std::max(static_cast<uint32_t>(job.k), 1U);
  int64_t tiles_left = 0, sharing = 0, most_sharing = 1;
  if (job.prefetcher != nullptr && job.prefetcher->lines() > 0) {
    tiles_left = (job.m + kRowsAtOnce - 1) / kRowsAtOnce * ((job.n + kPanel - 1) / kPanel);
    job.prefetcher->spread_over(tiles_left);
    most_sharing = std::max(static_cast<uint32_t>(Requests::kMost) / depth, 1U);
  }
  const bool is_gapless = job.a_places.rows == nullptr && job.a_depth_stride == 1 &&
                          (job.ldb == 0 || job.ldb == kPanel);
  Requests requests;
  // With nothing to prefetch, the tiles prefetch this harmless address.
  requests.lines[0] = reinterpret_cast<uintptr_t>(&requests);
  requests.place = requests.pace = 0;
  for (int64_t row = 0, rows = 0; row < job.m; row += rows) {
    // Two tiles of 4 rows keep the FMA units busier than 6 and 2.
    const int64_t left = job.m - row;
    rows = left <= kRowsAtOnce ? left : left <= 8 ? 4 : kRowsAtOnce;
    int64_t column = 0;
    const auto call = [&](auto tile) ONNXGRAD_LAMBDA {
      tile(job, row, job.b + column * (job.ldb != 0 ? 1 : std::max(job.k, job.b_depth)),
           job.c + row * job.ldc + column, requests);
    };
    if (rows <= 2 && is_gapless && job.ldb == 0) {
      // Use wider tiles: with fewer than eight accumulators, each FMA would wait for an earlier
      // one.
      for (const int64_t width = 8 / rows * kLanes; column + width <= job.n; column += width) {
        call(rows == 1 ? multiply_tile<kPairs, 1, 8, Walk::Contiguous>
                       : multiply_tile<kPairs, 2, 4, Walk::Contiguous>);
      }
    }
    for (; column < job.n; column += kPanel) {
      requests.place += requests.pace * job.k;
      if (sharing-- == 0 && tiles_left > 0) {
        const int64_t count = std::min(tiles_left, most_sharing), steps = count * depth;
        const int64_t lines =
            job.prefetcher->take(count, requests.lines.data(), std::min(steps, Requests::kMost));
        requests.place = 0;
        requests.pace = static_cast<uint32_t>(lines << 16) / static_cast<uint32_t>(steps);
        tiles_left -= count;
        sharing = count - 1;
      }
      const int64_t last_vector = (std::min(job.n - column, kPanel) - 1) / kLanes;
      const size_t kind = (rows - 1) * kVectorsAtOnce + last_vector;
      kind + 1 == tiles.size() && is_gapless
          ? call(multiply_tile<kPairs, kRowsAtOnce, kVectorsAtOnce, Walk::Contiguous>)
          : call(tiles[kind]);
    }
  }
}

double run_peak_fma(int64_t rounds) {
  constexpr int kCount = 12;
  volatile float unknown = 0.5F;
  const Vector factor = splat(unknown);
  Vector sums[kCount];
#pragma GCC unroll 12
  for (int i = 0; i < kCount; ++i) sums[i] = splat(unknown);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (int i = 0; i < kCount; ++i) sums[i] = hn::MulAdd(sums[i], factor, factor);
  }
#pragma GCC unroll 12
  for (int i = 0; i < kCount; ++i) unknown = hn::GetLane(hn::SumOfLanes(kFloats, sums[i]));
  return static_cast<double>(2 * kCount * kLanes * rounds);
}

void fill_multiply(Simd& simd) {
  simd.run_peak_fma = run_peak_fma;
  simd.lanes = kLanes;
  simd.panel_columns = kPanel;
  simd.multiply = multiply<false>;
#if HWY_TARGET == HWY_AVX3
  simd.converts_bfloat16 = __builtin_cpu_supports("avx512bf16") != 0;
  if (simd.converts_bfloat16) simd.multiply_pairs = multiply<true>;
#endif
}

}  // namespace onnxgrad::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
const onnxgrad::cpu::Fillers onnxgrad::cpu::kMultiply = ONNXGRAD_FOR_EACH_ISA(fill_multiply);
#endif
