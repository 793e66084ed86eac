// Weights of 4 bits: unpacking them, and dot products with them.
#include "cpu/simd/targets.hpp"

#define HWY_TARGET_INCLUDE "cpu/simd/nibbles.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/narrow-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace onnxgrad::cpu::HWY_NAMESPACE {

/// The low and the high codes of kLanes bytes.
HWY_INLINE void read_nibbles(const uint8_t* bytes, Vector& low, Vector& high) {
  const hn::Rebind<int32_t, decltype(kFloats)> whole;
  const auto both =
      hn::PromoteTo(whole, hn::LoadU(hn::Rebind<uint8_t, decltype(kFloats)>(), bytes));
  low = hn::ConvertTo(kFloats, hn::And(both, hn::Set(whole, 15)));
  high = hn::ConvertTo(kFloats, hn::ShiftRight<4>(both));
}

void unpack_nibbles(const Nibbles& rows, float* values, int64_t pitch) {
  for (int64_t row = 0; row < rows.count; ++row, values += pitch) {
    const uint8_t* const bytes = rows.codes + row * rows.pitch * rows.block / 2;
    Prefetcher::fetch(reinterpret_cast<uintptr_t>(bytes) + rows.blocks * rows.block / 2,
                      Prefetcher::ToL2);
    for (int64_t block = 0, at = 0; block < rows.blocks; ++block) {
      const int64_t place = row * rows.pitch + block;
      const Vector scale = splat(rows.scales[place]),
                   zero = splat(rows.zeros[place * rows.zero_stride]);
      for (const int64_t end = at + rows.block / 2; at < end; at += kLanes) {
        Vector low, high;
        read_nibbles(bytes + at, low, high);
        hn::StoreInterleaved2(hn::Mul(hn::Sub(low, zero), scale),
                              hn::Mul(hn::Sub(high, zero), scale), kFloats, values + 2 * at);
      }
    }
  }
}

/// Four rows go together, so that each vector of `x` is loaded once for all.
template <bool kHasOneZero, int64_t kBlock>
void dot_four_nibbles(const Nibbles& rows, const float* x, float* sums) {
  constexpr int kRows = 4;
  const int64_t half = (kBlock > 0 ? kBlock : rows.block) / 2, odd = rows.blocks * half;
  const Vector only_zero = splat(rows.zeros[0]);
  for (int64_t first = 0; first < rows.count; first += kRows) {
    int64_t places[kRows];
    Vector totals[kRows];
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
      places[i] = std::min(first + i, rows.count - 1) * rows.pitch;
      totals[i] = splat(0);
    }
    const auto ahead = reinterpret_cast<uintptr_t>(rows.codes + places[0] * half) + 4096;
    for (int64_t block = 0; block < rows.blocks; ++block) {
      for (int64_t at = block * half; at < (block + 1) * half; at += kLanes) {
        Prefetcher::fetch(ahead + kRows * at, Prefetcher::ToL2);
        const Vector even_x = load(x + at), odd_x = load(x + odd + at);
#pragma GCC unroll 4
        for (int i = 0; i < kRows; ++i) {
          Vector low, high;
          read_nibbles(rows.codes + places[i] * half + at, low, high);
          const Vector zero = kHasOneZero ? only_zero : splat(rows.zeros[places[i] + block]);
          Vector sum = hn::Mul(hn::Sub(low, zero), even_x);
          multiply_add(hn::Sub(high, zero), odd_x, sum);
          multiply_add(sum, splat(rows.scales[places[i] + block]), totals[i]);
        }
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i)
      sums[first + i] = hn::GetLane(hn::SumOfLanes(kFloats, totals[i]));
  }
}

void dot_nibbles(const Nibbles& rows, const float* x, float* sums) {
  if (rows.zero_stride != 0) return dot_four_nibbles<false, 0>(rows, x, sums);
  rows.block == 32 ? dot_four_nibbles<true, 32>(rows, x, sums)
                   : dot_four_nibbles<true, 0>(rows, x, sums);
}

void fill_nibbles(Simd& simd) {
  simd.unpack_nibbles = unpack_nibbles;
  simd.dot_nibbles = dot_nibbles;
}

}  // namespace onnxgrad::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
const onnxgrad::cpu::Fillers onnxgrad::cpu::kNibbles = ONNXGRAD_FOR_EACH_ISA(fill_nibbles);
#endif
