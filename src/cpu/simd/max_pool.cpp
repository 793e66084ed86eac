// Max pooling on NHWC images and its gradient, vectorized across channels. The forward pass records
// each argmax as a tap number in one byte. The gradient is a gather: each input pixel sums the
// gradients of the windows that it won.
#include "cpu/simd/targets.hpp"

#define HWY_TARGET_INCLUDE "cpu/simd/max_pool.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace onnxgrad::cpu::HWY_NAMESPACE {

template <int kCount>
struct Few {};

/// Calls `visit(Few<count>, position, channel, lanes)` for four positions at a time, and then for
/// single ones. Positions that go together share the overhead of each tap, and hide each other's
/// latency.
template <class Visit>
HWY_INLINE void each_few(const PixelRun& job, const Visit& visit) {
  int64_t position = 0;
  const auto take = [&]<int kFew>(Few<kFew> few) ONNXGRAD_LAMBDA {
    for (; position + kFew <= job.positions; position += kFew) {
      each_vector(job.channels, [&](int64_t channel, int64_t lanes) ONNXGRAD_LAMBDA {
        job.prefetcher->advance(kFew * lanes);
        visit(few, position, channel, lanes);
      });
    }
  };
  take(Few<4>());
  take(Few<1>());
}

HWY_INLINE hn::Vec<decltype(kIntegers)> number_of(const TapSource& tap) {
  return hn::Set(kIntegers, static_cast<int32_t>(tap.number));
}

void max_pool(const PixelRun& stretch, float* result, uint8_t* winners) {
  const PixelRun job = stretch;
  const Vector first = job.tap_count > 0 ? hn::BitCast(kFloats, number_of(*job.taps)) : splat(0);
  each_few(job, [&]<int kFew>(Few<kFew>, int64_t position, int64_t channel,
                              int64_t lanes) ONNXGRAD_LAMBDA {
    Vector best[kFew], winner[kFew];
#pragma GCC unroll 4
    for (int i = 0; i < kFew; ++i) best[i] = splat(-kInfinity), winner[i] = first;
    for (const TapSource* tap = job.taps; tap != job.taps + job.tap_count; ++tap) {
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

void max_pool_gradient(const PixelRun& stretch, float* result) {
  const PixelRun job = stretch;
  each_few(job, [&]<int kFew>(Few<kFew>, int64_t position, int64_t channel,
                              int64_t lanes) ONNXGRAD_LAMBDA {
    Vector totals[kFew];
#pragma GCC unroll 4
    for (int i = 0; i < kFew; ++i) totals[i] = splat(0);
    for (const TapSource* tap = job.taps; tap != job.taps + job.tap_count; ++tap) {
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

void fill_max_pool(Simd& simd) {
  simd.max_pool = max_pool;
  simd.max_pool_gradient = max_pool_gradient;
}

}  // namespace onnxgrad::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
const onnxgrad::cpu::Fillers onnxgrad::cpu::kMaxPool = ONNXGRAD_FOR_EACH_ISA(fill_max_pool);
#endif
