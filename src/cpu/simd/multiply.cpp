// The register kernel under every matrix product and convolution.
#include "cpu/simd/targets.hpp"

#define HWY_TARGET_INCLUDE "cpu/simd/multiply.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace onnxgrad::cpu::HWY_NAMESPACE {

// As many sums as fit beside one row of b, in 16 or 32 registers.
constexpr int kRowsAtOnce = 6;
constexpr int kVectorsAtOnce = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON ? 4 : 2;
constexpr int64_t kPanel = kVectorsAtOnce * kLanes;

/// Lines of memory that a tile asks for, one in each round of its loop. All at once, they would
/// stall the core.
struct Requests {
  static constexpr int64_t kRound = 4, kMost = 96;
  std::array<const void*, kMost> lines;
  uint32_t pace;  // Lines for each round, in 65536ths.
};

template <bool kPairs>
HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
#if HWY_TARGET == HWY_AVX3
  // Highway lacks this instruction, and its intrinsic would need a target of its own.
  if constexpr (kPairs) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
#endif
  return hn::MulAdd(a, b, sum);
}

template <bool kPairs, int kRowCount, int kVectors>
void multiply_tile(const Multiplication& job, const float* a, const float* b, float* c,
                   const Requests& requests) {
  const int64_t row_stride = job.a_row_stride;
  const int64_t depth_stride = job.a_depth_stride;
  const int64_t b_pitch = job.b_pitch != 0 ? job.b_pitch : kVectors * kLanes;
  const int64_t c_pitch = job.c_pitch;
  Vector sums[kRowCount * kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < kRowCount * kVectors; ++i) {
    sums[i] = splat(0);
    __builtin_prefetch(c + i / kVectors * c_pitch + i % kVectors * kLanes, 1);
  }
  const auto step = [&]() ONNXGRAD_LAMBDA {
    Vector row_of_b[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) row_of_b[v] = load(b + v * kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < kRowCount; ++row) {
      const Vector factor = splat(a[row * row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        sums[row * kVectors + v] =
            multiply_add<kPairs>(factor, row_of_b[v], sums[row * kVectors + v]);
      }
    }
    a += depth_stride;
    b += b_pitch;
  };
  const uint64_t pace = requests.pace;
  uint64_t place = 0;
  for (int64_t left = job.depth / Requests::kRound; left > 0; --left, place += pace) {
    __builtin_prefetch(requests.lines[place >> 16], 0, 2);
#pragma GCC unroll 4
    for (int i = 0; i < Requests::kRound; ++i) step();
  }
#pragma GCC unroll 1
  for (int64_t left = job.depth % Requests::kRound; left > 0; --left) step();
  const bool accumulate = job.accumulate;
#pragma GCC unroll 24
  for (int i = 0; i < kRowCount * kVectors; ++i) {
    float* target = c + i / kVectors * c_pitch + i % kVectors * kLanes;
    store(accumulate ? hn::Add(sums[i], load(target)) : sums[i], target);
  }
}

template <bool kPairs, int... kIndex>
constexpr auto all_tiles(std::integer_sequence<int, kIndex...> /*indices*/) {
  return std::array{
      multiply_tile<kPairs, kIndex / kVectorsAtOnce + 1, kIndex % kVectorsAtOnce + 1>...};
}

template <bool kPairs>
void multiply(const Multiplication& job) {
  static constexpr auto kTileFor =
      all_tiles<kPairs>(std::make_integer_sequence<int, kRowsAtOnce * kVectorsAtOnce>());
  if (job.ahead != nullptr)
    job.ahead->spread_over(job.rows * ((job.columns + kPanel - 1) / kPanel));
  const int64_t room = std::min(job.depth / Requests::kRound, Requests::kMost);
  const auto unit =
      static_cast<uint32_t>(65536 / std::max<int64_t>(job.depth / Requests::kRound, 1));
  Requests requests;
  requests.lines[0] = job.b;
  requests.pace = 0;
  for (int64_t row = 0, rows = 0; row < job.rows; row += rows) {
    // Two tiles of 4 rows keep the FMA units busier than 6 and 2.
    const int64_t left = job.rows - row;
    rows = left <= kRowsAtOnce ? left : left <= 8 ? 4 : kRowsAtOnce;
    for (int64_t column = 0; column < job.columns; column += kPanel) {
      if (job.ahead != nullptr) {
        uint32_t count = 0;
        job.ahead->advance(rows, [&](const void* line) {
          count < room ? void(requests.lines[count++] = line) : Ahead::fetch(line);
        });
        requests.pace = count * unit;
      }
      const int64_t last_vector = (std::min(job.columns - column, kPanel) - 1) / kLanes;
      kTileFor[(rows - 1) * kVectorsAtOnce + last_vector](
          job, job.a + row * job.a_row_stride, job.b + column * (job.b_pitch != 0 ? 1 : job.depth),
          job.c + row * job.c_pitch + column, requests);
    }
  }
}

double multiply_in_registers(int64_t rounds) {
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
  simd.multiply_in_registers = multiply_in_registers;
  simd.lanes = kLanes;
  simd.panel_columns = kPanel;
  simd.multiply = multiply<false>;
#if HWY_TARGET == HWY_AVX3
  if (__builtin_cpu_supports("avx512bf16")) simd.multiply_pairs = multiply<true>;
#endif
}

}  // namespace onnxgrad::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
const onnxgrad::cpu::Fillers onnxgrad::cpu::kMultiply = ONNXGRAD_FOR_EACH_ISA(fill_multiply);
#endif
