// Windows that keep channels apart: depthwise convolution and pooling.
#include "cpu/simd/targets.hpp"

#define HWY_TARGET_INCLUDE "cpu/simd/windows.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace onnxgrad::cpu::HWY_NAMESPACE {

template <int kCount>
struct Few {};

/// Several positions at once share the cost of each tap, and hide each other's latency. This calls
/// `visit(how many, position, channel, lanes)`.
template <class Visit>
HWY_INLINE void each_few(const Stretch& job, const Visit& visit) {
  int64_t position = 0;
  const auto take = [&]<int kFew>(Few<kFew> few) ONNXGRAD_LAMBDA {
    for (; position + kFew <= job.positions; position += kFew) {
      job.ahead->advance(kFew * job.channels);
      each_vector(job.channels, [&](int64_t channel, int64_t lanes)
                                    ONNXGRAD_LAMBDA { visit(few, position, channel, lanes); });
    }
  };
  take(Few<4>());
  take(Few<1>());
}

/// The weights of the commonest window stay in registers.
void weigh_nine(const Stretch job, const float* weights, float* result) {
  constexpr int kTaps = 9;
  constexpr int64_t kRun = 14;  // Positions whose channels the first-level cache holds together.
  const float* sources[kTaps];
  for (int i = 0; i < kTaps; ++i) sources[i] = job.taps[i].source;
  for (int64_t first = 0; first < job.positions; first += kRun) {
    const int64_t end = std::min(first + kRun, job.positions);
    for (int64_t channel = 0; channel < job.channels; channel += kLanes) {
      job.ahead->advance((end - first) * kLanes);
      Vector own[kTaps];
#pragma GCC unroll 9
      for (int i = 0; i < kTaps; ++i)
        own[i] = load(weights + job.taps[i].number * job.channels + channel);
      float* target = result + first * job.result_pitch + channel;
      for (int64_t at = first * job.source_pitch + channel; at < end * job.source_pitch;
           at += job.source_pitch, target += job.result_pitch) {
        Vector sum = splat(0);
#pragma GCC unroll 9
        for (int i = 0; i < kTaps; ++i) sum = hn::MulAdd(own[i], load(sources[i] + at), sum);
        store(sum, target);
      }
    }
  }
}

void weighted_sum(const Stretch& stretch, const float* weights, float* result) {
  const Stretch job = stretch;
  if (weights != nullptr && job.tap_count == 9 && job.channels % kLanes == 0)
    return weigh_nine(job, weights, result);
  each_few(job, [&]<int kFew>(Few<kFew>, int64_t position, int64_t channel,
                              int64_t lanes) ONNXGRAD_LAMBDA {
    Vector sums[kFew];
    for (Vector& sum : sums) sum = splat(0);
    for (const Tap* tap = job.taps; tap != job.taps + job.tap_count; ++tap) {
      const Vector weight = weights != nullptr
                                ? load(weights + tap->number * job.channels + channel, lanes)
                                : splat(1);
      const float* source = tap->source + position * job.source_pitch + channel;
#pragma GCC unroll 4
      for (int i = 0; i < kFew; ++i)
        sums[i] = hn::MulAdd(weight, load(source + i * job.source_pitch, lanes), sums[i]);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kFew; ++i)
      store(sums[i], result + (position + i) * job.result_pitch + channel, lanes);
  });
}

HWY_INLINE hn::Vec<decltype(kIntegers)> number_of(const Tap& tap) {
  return hn::Set(kIntegers, static_cast<int32_t>(tap.number));
}

void maximum(const Stretch& stretch, float* result, uint8_t* winners) {
  const Stretch job = stretch;
  const Vector first = job.tap_count > 0 ? hn::BitCast(kFloats, number_of(*job.taps)) : splat(0);
  each_few(job, [&]<int kFew>(Few<kFew>, int64_t position, int64_t channel, int64_t lanes)
                    ONNXGRAD_LAMBDA {
                      Vector best[kFew], winner[kFew];
#pragma GCC unroll 4
                      for (int i = 0; i < kFew; ++i) best[i] = splat(-kInfinity), winner[i] = first;
                      for (const Tap* tap = job.taps; tap != job.taps + job.tap_count; ++tap) {
                        const float* source = tap->source + position * job.source_pitch + channel;
                        const Vector number = hn::BitCast(kFloats, number_of(*tap));
#pragma GCC unroll 4
                        for (int i = 0; i < kFew; ++i) {
                          const Vector seen = load(source + i * job.source_pitch, lanes);
                          const auto better = hn::Or(hn::Gt(seen, best[i]), hn::IsNaN(seen));
                          best[i] = hn::IfThenElse(better, seen, best[i]);
                          winner[i] = hn::IfThenElse(better, number, winner[i]);
                        }
                      }
#pragma GCC unroll 4
                      for (int i = 0; i < kFew; ++i) {
                        const int64_t at = (position + i) * job.result_pitch + channel;
                        store(best[i], result + at, lanes);
                        store_bytes(hn::BitCast(kIntegers, winner[i]), winners + at, lanes);
                      }
                    });
}

void route_to_winners(const Stretch& stretch, float* result) {
  const Stretch job = stretch;
  each_few(job, [&]<int kFew>(Few<kFew>, int64_t position, int64_t channel,
                              int64_t lanes) ONNXGRAD_LAMBDA {
    Vector totals[kFew];
    for (Vector& total : totals) total = splat(0);
    for (const Tap* tap = job.taps; tap != job.taps + job.tap_count; ++tap) {
#pragma GCC unroll 4
      for (int i = 0; i < kFew; ++i) {
        const int64_t at = (position + i) * job.source_pitch + channel;
        const auto winner = load_bytes(tap->winners + at, lanes);
        const auto won = hn::RebindMask(kFloats, hn::Eq(winner, number_of(*tap)));
        totals[i] =
            hn::IfThenElse(won, hn::Add(totals[i], load(tap->source + at, lanes)), totals[i]);
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kFew; ++i)
      store(totals[i], result + (position + i) * job.result_pitch + channel, lanes);
  });
}

template <int kTaps>
HWY_INLINE void correlate_taps(const Stretch job, int64_t first, const Tap* taps,
                               const float* gradient, float* totals) {
  each_vector(job.channels, [&](int64_t channel, int64_t lanes) ONNXGRAD_LAMBDA {
    job.ahead->advance((job.positions - first) * lanes * kTaps / job.tap_count);
    Vector sums[kTaps];
    for (Vector& sum : sums) sum = splat(0);
    for (int64_t position = first; position < job.positions; ++position) {
      const Vector factor = load(gradient + position * job.result_pitch + channel, lanes);
      const int64_t at = position * job.source_pitch + channel;
#pragma GCC unroll 9
      for (int i = 0; i < kTaps; ++i) {
        sums[i] = hn::MulAdd(factor, load(taps[i].source + at, lanes), sums[i]);
      }
    }
#pragma GCC unroll 9
    for (int i = 0; i < kTaps; ++i) {
      float* total = totals + taps[i].number * job.channels + channel;
      store(hn::Add(sums[i], load(total, lanes)), total, lanes);
    }
  });
}

void correlate(const Stretch& stretch, const float* gradient, float* totals) {
  // Few enough positions that the first-level cache keeps each line until its last channel.
  constexpr int64_t kRun = 28;
  for (int64_t first = 0; first < stretch.positions; first += kRun) {
    Stretch job = stretch;
    job.positions = std::min(first + kRun, job.positions);
    int64_t tap = 0;
    for (; tap + 9 <= job.tap_count; tap += 9)
      correlate_taps<9>(job, first, job.taps + tap, gradient, totals);
    for (; tap + 3 <= job.tap_count; tap += 3)
      correlate_taps<3>(job, first, job.taps + tap, gradient, totals);
    for (; tap < job.tap_count; ++tap)
      correlate_taps<1>(job, first, job.taps + tap, gradient, totals);
  }
}

void fill_windows(Simd& simd) {
  simd.weighted_sum = weighted_sum;
  simd.maximum = maximum;
  simd.route_to_winners = route_to_winners;
  simd.correlate = correlate;
}

}  // namespace onnxgrad::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
const onnxgrad::cpu::Fillers onnxgrad::cpu::kWindows = ONNXGRAD_FOR_EACH_ISA(fill_windows);
#endif
