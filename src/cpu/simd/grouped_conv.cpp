// Convolution in small groups of channels on NHWC images, and its weight gradient. It runs as one
// depthwise convolution for each pairing of a group's channels with its filters (see Groups in
// simd.hpp). So the loops over taps are plain FMAs, and lanes are permuted only outside them.
#include "cpu/simd/targets.hpp"

#define HWY_TARGET_INCLUDE "cpu/simd/grouped_conv.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace onnxgrad::cpu::HWY_NAMESPACE {

constexpr int kFewestPairings = kLanes > 1 ? 2 : 1;

/// The permutation in which lane i takes lane i ^ flip.
HWY_INLINE auto swapping(int64_t flip) {
  return hn::IndicesFromVec(
      kFloats, hn::Xor(hn::Iota(kIntegers, 0), hn::Set(kIntegers, static_cast<int32_t>(flip))));
}

/// Computes kPositions output pixels by one vector of channels. It accumulates kPairings pairings
/// at a time, and then permutes each sum to its output channels.
template <int kPairings, int kPositions>
HWY_INLINE void mix_positions(const PixelRun& job, const Groups& groups, int64_t position,
                              int64_t channel, int64_t lanes, const float* weights, float* result) {
  const int64_t pitch = job.source_pitch;
  for (int64_t first = 0; first < std::min(groups.size, kLanes); first += kPairings) {
    Vector sums[kPositions * kPairings];
#pragma GCC unroll 24
    for (Vector& sum : sums) sum = splat(0);
    for (int64_t far = 0; far < groups.size; far += kLanes) {
      for (const TapSource* tap = job.taps; tap != job.taps + job.tap_count; ++tap) {
        const float* source = tap->source + position * pitch + (channel ^ far);
        const float* own = weights + groups.place(kLanes, channel, tap->number, far + first);
        Vector factors[kPairings];
#pragma GCC unroll 4
        for (int j = 0; j < kPairings; ++j) factors[j] = load(own + j * kLanes);
#pragma GCC unroll 6
        for (int i = 0; i < kPositions; ++i) {
          const Vector seen = load(source + i * pitch, lanes);
#pragma GCC unroll 4
          for (int j = 0; j < kPairings; ++j)
            multiply_add(seen, factors[j], sums[i * kPairings + j]);
        }
      }
    }
#pragma GCC unroll 6
    for (int i = 0; i < kPositions; ++i) {
      float* const target = result + (position + i) * job.result_pitch + channel;
      Vector total = first > 0 ? load(target, lanes) : splat(0);
#pragma GCC unroll 4
      for (int j = 0; j < kPairings; ++j)
        total = hn::Add(total, hn::TableLookupLanes(sums[i * kPairings + j], swapping(first + j)));
      store(total, target, lanes);
    }
  }
}

template <int kPairings>
void mix_by(const PixelRun job, const Groups groups, const float* weights, float* result) {
  each_vector(job.channels, [&](int64_t channel, int64_t lanes) ONNXGRAD_LAMBDA {
    int64_t position = 0;
    const auto take = [&](auto count) ONNXGRAD_LAMBDA {
      for (; position + count <= job.positions; position += count) {
        job.prefetcher->advance(count * lanes);
        mix_positions<kPairings, count>(job, groups, position, channel, lanes, weights, result);
      }
    };
    take(std::integral_constant<int, 6>());
    take(std::integral_constant<int, 5>());
    take(std::integral_constant<int, 2>());
    take(std::integral_constant<int, 1>());
  });
}

void grouped_conv(const PixelRun& job, const Groups& groups, const float* weights, float* result) {
  if constexpr (kHasManyRegisters) {
    if (groups.size >= 4) return mix_by<4>(job, groups, weights, result);
  }
  mix_by<kFewestPairings>(job, groups, weights, result);
}

/// Adds the weight gradient of kTaps taps and one vector of channels to `totals`. Here it is the
/// output gradient that is permuted, once for all those taps.
template <int kTaps>
HWY_INLINE void correlate_pairings(const PixelRun& job, const Groups& groups, const TapSource* taps,
                                   int64_t channel, int64_t lanes, const float* gradient,
                                   float* totals) {
  constexpr int kPairings = kFewestPairings;
  for (int64_t first = 0; first < groups.size; first += kPairings) {
    job.prefetcher->advance(job.positions * lanes * kTaps * kPairings /
                            (job.tap_count * groups.size));
    const int64_t near = first % kLanes;
    Vector sums[kTaps * kPairings];
#pragma GCC unroll 18
    for (Vector& sum : sums) sum = splat(0);
    for (int64_t position = 0; position < job.positions; ++position) {
      const Vector arriving = load(gradient + position * job.result_pitch + channel, lanes);
      Vector factors[kPairings];
#pragma GCC unroll 2
      for (int j = 0; j < kPairings; ++j)
        factors[j] = hn::TableLookupLanes(arriving, swapping(near + j));
      const int64_t at = position * job.source_pitch + (channel ^ (first - near));
#pragma GCC unroll 9
      for (int i = 0; i < kTaps; ++i) {
        const Vector seen = load(taps[i].source + at, lanes);
#pragma GCC unroll 2
        for (int j = 0; j < kPairings; ++j) multiply_add(seen, factors[j], sums[i * kPairings + j]);
      }
    }
#pragma GCC unroll 9
    for (int i = 0; i < kTaps; ++i) {
      float* const total = totals + groups.place(kLanes, channel, taps[i].number, first);
#pragma GCC unroll 2
      for (int j = 0; j < kPairings; ++j)
        store(hn::Add(sums[i * kPairings + j], load(total + j * kLanes)), total + j * kLanes);
    }
  }
}

void grouped_weight_gradient(const PixelRun& stretch, const Groups& groups, const float* gradient,
                             float* totals) {
  const PixelRun job = stretch;
  each_vector(job.channels, [&](int64_t channel, int64_t lanes) ONNXGRAD_LAMBDA {
    int64_t tap = 0;
    const auto take = [&](auto count) ONNXGRAD_LAMBDA {
      for (; tap + count <= job.tap_count; tap += count)
        correlate_pairings<count>(job, groups, job.taps + tap, channel, lanes, gradient, totals);
    };
    if constexpr (kHasManyRegisters) take(std::integral_constant<int, 9>());
    take(std::integral_constant < int, kHasManyRegisters ? 6 : 5 > ());
    take(std::integral_constant<int, 4>());
    take(std::integral_constant<int, 1>());
  });
}

void fill_groups(Simd& simd) {
  simd.grouped_conv = grouped_conv;
  simd.grouped_weight_gradient = grouped_weight_gradient;
}

}  // namespace onnxgrad::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
const onnxgrad::cpu::Fillers onnxgrad::cpu::kGroups = ONNXGRAD_FOR_EACH_ISA(fill_groups);
#endif
