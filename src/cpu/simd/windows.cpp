// Windows that keep channels apart: depthwise convolution and pooling.
#include "cpu/simd/targets.hpp"

#define HWY_TARGET_INCLUDE "cpu/simd/windows.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace onnxgrad::cpu::HWY_NAMESPACE {

/// Several positions at once share each weight, and hide the latency of their sums.
template <int kPositions>
HWY_INLINE void weigh(const Stretch job, int64_t position, const float* weights, float* result) {
  job.ahead->advance(kPositions * job.channels);
  each_vector(job.channels, [&](int64_t channel, int64_t lanes) ONNXGRAD_LAMBDA {
    Vector sums[kPositions];
    for (Vector& sum : sums) sum = splat(0);
    for (const Tap* tap = job.taps; tap != job.taps + job.tap_count; ++tap) {
      const Vector weight = weights != nullptr
                                ? load(weights + tap->number * job.channels + channel, lanes)
                                : splat(1);
      const float* source = tap->source + position * job.source_pitch + channel;
#pragma GCC unroll 4
      for (int i = 0; i < kPositions; ++i) {
        sums[i] = hn::MulAdd(weight, load(source + i * job.source_pitch, lanes), sums[i]);
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kPositions; ++i) {
      store(sums[i], result + (position + i) * job.result_pitch + channel, lanes);
    }
  });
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

void weighted_sum(const Stretch& job, const float* weights, float* result) {
  if (weights != nullptr && job.tap_count == 9 && job.channels % kLanes == 0)
    return weigh_nine(job, weights, result);
  int64_t position = 0;
  for (; position + 4 <= job.positions; position += 4) weigh<4>(job, position, weights, result);
  for (; position < job.positions; ++position) weigh<1>(job, position, weights, result);
}

void maximum(const Stretch& stretch, float* result, uint8_t* winners) {
  const Stretch job = stretch;
  for (int64_t position = 0; position < job.positions; ++position) {
    job.ahead->advance(job.channels);
    each_vector(job.channels, [&](int64_t channel, int64_t lanes) ONNXGRAD_LAMBDA {
      Vector best = splat(-kInfinity);
      Vector winner = splat(job.tap_count > 0 ? static_cast<float>(job.taps->number) : 0);
      for (const Tap* tap = job.taps; tap != job.taps + job.tap_count; ++tap) {
        const Vector seen = load(tap->source + position * job.source_pitch + channel, lanes);
        const auto better = hn::Or(hn::Gt(seen, best), hn::IsNaN(seen));
        best = hn::IfThenElse(better, seen, best);
        winner = hn::IfThenElse(better, splat(static_cast<float>(tap->number)), winner);
      }
      store(best, result + position * job.result_pitch + channel, lanes);
      store_bytes(winner, winners + position * job.result_pitch + channel, lanes);
    });
  }
}

void route_to_winners(const Stretch& stretch, float* result) {
  const Stretch job = stretch;
  for (int64_t position = 0; position < job.positions; ++position) {
    job.ahead->advance(job.channels);
    each_vector(job.channels, [&](int64_t channel, int64_t lanes) ONNXGRAD_LAMBDA {
      const int64_t at = position * job.source_pitch + channel;
      Vector total = splat(0);
      for (const Tap* tap = job.taps; tap != job.taps + job.tap_count; ++tap) {
        const auto won =
            hn::Eq(load_bytes(tap->winners + at, lanes), splat(static_cast<float>(tap->number)));
        total = hn::Add(total, hn::IfThenElseZero(won, load(tap->source + at, lanes)));
      }
      store(total, result + position * job.result_pitch + channel, lanes);
    });
  }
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
