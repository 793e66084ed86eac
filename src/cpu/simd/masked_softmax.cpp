// Attention's softmax, with its mask, bias and dropout, forward and backward. Scores in simd.hpp
// has the formula. There are three passes: scale and mask, exponentiate and sum, and normalize.
// Each pass takes several rows, so that one row's reduction overlaps the loads of the next.
#include <cmath>

#include "cpu/simd/targets.hpp"

#define HWY_TARGET_INCLUDE "cpu/simd/masked_softmax.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/narrow-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace onnxgrad::cpu::HWY_NAMESPACE {

HWY_INLINE hn::Mask<Floats> is_hidden(const float* visible, int64_t lanes) {
  return hn::Eq(load(visible, lanes), splat(0));
}

int64_t reach(const Scores& job) {
  // If some key's mask is above kSeen, a key whose mask is at most kHidden gets a probability of
  // zero, whatever Q K^T is. So scan from the end for the last vector of keys that is not hidden.
  constexpr float kHidden = -1e30F, kSeen = -1e29F;
  for (int64_t i = (job.keys - 1) / kLanes * kLanes; i >= 0; i -= kLanes) {
    const int64_t lanes = std::min(job.keys - i, kLanes);
    Vector mask = job.bias.first != nullptr ? load(job.bias.first + i, lanes) : splat(0);
    if (job.visible.first != nullptr)
      mask = choose(is_hidden(job.visible.first + i, lanes), plus(mask, splat(job.fill)), mask);
    mask = choose(hn::FirstN(kFloats, lanes), mask, splat(kHidden));
    if (hn::AllTrue(kFloats, hn::Le(mask, splat(kHidden)))) continue;
    return hn::AllFalse(kFloats, hn::Gt(mask, splat(kSeen))) ? job.keys : i + lanes;
  }
  return job.keys;
}

/// Applies the scale, the mask (kSelects) and the bias (kAdds) in place, and writes each row's
/// maximum to `largest`. The padding becomes minus infinity.
template <bool kSelects, bool kAdds>
void finish_scores(const Scores& given, float* largest) {
  const Scores job = given;
  for (int64_t row = 0; row < job.rows; ++row) {
    float* const scores = job.probabilities[row];
    const float *visible = job.visible[row], *bias = job.bias[row];
    const auto finish = [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
      Vector score = times(load(scores + i), splat(job.scale));
      if (kSelects) score = choose(is_hidden(visible + i, lanes), splat(job.fill), score);
      if (kAdds) score = plus(score, load(bias + i, lanes));
      if (lanes < kLanes) score = choose(hn::FirstN(kFloats, lanes), score, splat(-kInfinity));
      store(score, scores + i);
      return score;
    };
    Vector most = splat(-kInfinity);
    each_vector<2 * kLanes>(job.keys, [&](int64_t i, int64_t count) ONNXGRAD_LAMBDA {
      const Vector first = finish(i, std::min(count, kLanes));
      most = hn::Max(most,
                     count > kLanes ? hn::Max(first, finish(i + kLanes, count - kLanes)) : first);
    });
    largest[row] = hn::GetLane(hn::MaxOfLanes(kFloats, most));
  }
}

/// Writes `count` values, two vectors at most, back to elements i and up of the row. With `narrows`
/// they are bf16, and so fill only the first half of the row's memory.
HWY_INLINE void put([[maybe_unused]] bool narrows, Vector first, Vector second, float* row,
                    int64_t i, int64_t count) {
#if HWY_TARGET == HWY_AVX3
  if (narrows) return _mm512_storeu_si512(row + i / 2, to_halves(first, second));
#endif
  store(first, row + i);
  if (count > kLanes) store(second, row + i + kLanes);
}

/// Turns scores into probabilities P, and applies dropout. The backward pass also computes the
/// score gradient, scale * P * (dP - sum(P * dP)), where dP is the incoming gradient after dropout.
template <bool kBackward, bool kDrops>
void normalize(const Scores& given, const float* largest) {
  const Scores job = given;
  const Vector boost = splat(1 / (1 - job.ratio));
  const auto dropped = [&](Vector x, const float* drawn) ONNXGRAD_LAMBDA {
    return kDrops ? hn::IfThenElseZero(hn::Ge(load(drawn), splat(job.ratio)), times(x, boost)) : x;
  };
  float inverses[Scores::kMostRows], means[Scores::kMostRows];
  for (int64_t row = 0; row < job.rows; ++row) {
    float* const probabilities = job.probabilities[row];
    const float *score_gradients = job.score_gradients[row], *drawn = job.drawn[row];
    const Vector most = splat(largest[row]);
    Vector total = splat(0), weighted = splat(0);
    for (int64_t i = 0; i < job.keys; i += kLanes) {
      const Vector power = decay(minus(load(probabilities + i), most));
      store(power, probabilities + i);
      total = plus(total, power);
      if (kBackward)
        weighted = mul_add(power, dropped(load(score_gradients + i), drawn + i), weighted);
    }
    inverses[row] = 1 / hn::GetLane(hn::SumOfLanes(kFloats, total));
    means[row] = kBackward ? hn::GetLane(hn::SumOfLanes(kFloats, weighted)) * inverses[row] : 0;
    if (job.prefetcher != nullptr) job.prefetcher->advance(1);
  }
  for (int64_t row = 0; row < job.rows; ++row) {
    float *probabilities = job.probabilities[row], *score_gradients = job.score_gradients[row],
          *for_bias = job.for_bias[row];
    if (job.zero_if_undefined && std::isnan(inverses[row])) {
      for (float* values : {probabilities, score_gradients}) {
        if (values != nullptr) std::fill_n(values, (job.keys + kLanes - 1) & -kLanes, 0.0F);
      }
      inverses[row] = means[row] = 0;
    }
    const float *visible = job.visible[row], *drawn = job.drawn[row];
    const Vector inverse = splat(inverses[row]), mean = splat(means[row]);
    const auto finish = [&](int64_t i, int64_t lanes, Vector& kept,
                            Vector& score_gradient) ONNXGRAD_LAMBDA {
      const Vector probability = times(load(probabilities + i), inverse);
      kept = dropped(probability, drawn + i);
      if (!kBackward) return;
      score_gradient =
          times(minus(dropped(load(score_gradients + i), drawn + i), mean), probability);
      if (for_bias != nullptr) store(score_gradient, for_bias + i, lanes);
      score_gradient = times(score_gradient, splat(job.scale));
      if (visible != nullptr)
        score_gradient = hn::IfThenZeroElse(is_hidden(visible + i, lanes), score_gradient);
    };
    each_vector<2 * kLanes>(job.keys, [&](int64_t i, int64_t count) ONNXGRAD_LAMBDA {
      Vector kept[2]{splat(0), splat(0)}, score_gradient[2]{splat(0), splat(0)};
      finish(i, std::min(count, kLanes), kept[0], score_gradient[0]);
      if (count > kLanes) finish(i + kLanes, count - kLanes, kept[1], score_gradient[1]);
      put(job.narrows, kept[0], kept[1], probabilities, i, count);
      if (kBackward)
        put(job.narrows, score_gradient[0], score_gradient[1], score_gradients, i, count);
    });
  }
}

void masked_softmax(const Scores& job) {
  constexpr std::array kFinishers{finish_scores<false, false>, finish_scores<false, true>,
                                  finish_scores<true, false>, finish_scores<true, true>};
  constexpr std::array kNormalizers{normalize<false, false>, normalize<false, true>,
                                    normalize<true, false>, normalize<true, true>};
  const auto kind = [](const auto& high, const auto& low) {
    return (high.first != nullptr ? 2 : 0) + (low.first != nullptr ? 1 : 0);
  };
  float largest[Scores::kMostRows];
  kFinishers[kind(job.visible, job.bias)](job, largest);
  kNormalizers[kind(job.score_gradients, job.drawn)](job, largest);
}

void fill_masked_softmax(Simd& simd) {
  simd.masked_softmax = masked_softmax;
  simd.reach = reach;
}

}  // namespace onnxgrad::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
const onnxgrad::cpu::Fillers onnxgrad::cpu::kMaskedSoftmax =
    ONNXGRAD_FOR_EACH_ISA(fill_masked_softmax);
#endif
