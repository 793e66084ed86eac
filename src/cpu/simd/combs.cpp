// Depthwise convolution and pooling by sums. An element is loaded once for all teeth of a comb.
#include "cpu/simd/targets.hpp"

#define HWY_TARGET_INCLUDE "cpu/simd/combs.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace onnxgrad::cpu::HWY_NAMESPACE {

constexpr int kPositions = 8;

/// Calls `visit` with each index as a constant, so that arrays of vectors stay in registers.
template <int kCount, class Visit>
HWY_INLINE void unrolled(const Visit& visit) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) ONNXGRAD_LAMBDA {
    (visit(std::integral_constant<int, kIndex>()), ...);
  }
  (std::make_integer_sequence<int, kCount>());
}

/// Up to kPositions of a comb's, in one vector of channels.
struct Piece {
  int64_t count, channel, lanes;
  int64_t source_offset, result_offset;
  uint32_t inside;  // A bit for each element of the sequence that it may see.
};

template <class Visit>
HWY_INLINE void each_piece(const Combing& job, const Comb& comb, const Visit& visit) {
  for (int64_t first = 0; first < comb.positions; first += kPositions) {
    const int64_t count = std::min<int64_t>(comb.positions - first, kPositions);
    const auto below = [&](int64_t end) {
      return (1U << std::clamp<int64_t>(end - first, 0, 16)) - 1;
    };
    const uint32_t inside = below(comb.end) & ~below(comb.first);
    each_vector(job.channels, [&](int64_t channel, int64_t lanes) ONNXGRAD_LAMBDA {
      job.ahead->advance(count * lanes);
      visit(Piece{count, channel, lanes, comb.source_offset + first * comb.source_pitch + channel,
                  comb.result_offset + first * comb.result_pitch + channel, inside});
    });
  }
}

/// Calls `visit(position, tooth, element)` for what the piece sees of a line.
template <int kTeeth, class Visit>
HWY_INLINE void each_seen(const Comb& comb, const Piece& piece, const float* line,
                          const Visit& visit) {
  // An address that is skipped may lie outside the line, where no pointer may.
  auto address = reinterpret_cast<uintptr_t>(line) + piece.source_offset * sizeof(float);
  uint32_t inside = piece.inside;
  unrolled<kPositions + kTeeth - 1>([&](auto index) ONNXGRAD_LAMBDA {
    conceal(inside), conceal(address);
    if (HWY_LIKELY((inside & 1U << index) != 0)) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      const Vector seen = load(reinterpret_cast<const float*>(address), piece.lanes);
      unrolled<kTeeth>([&](auto tooth) ONNXGRAD_LAMBDA {
        constexpr int kPosition = decltype(index)() - decltype(tooth)();
        if constexpr (kPosition >= 0 && kPosition < kPositions)
          visit(std::integral_constant<int, kPosition>(), tooth, seen);
      });
    }
    address += comb.source_pitch * sizeof(float);
  });
}

/// Calls `visit(position, offset)` for those that the piece has.
template <class Visit>
HWY_INLINE void each_result(const Comb& comb, const Piece& piece, const Visit& visit) {
  int64_t offset = piece.result_offset;
  unrolled<kPositions>([&](auto i) ONNXGRAD_LAMBDA {
    conceal(offset);
    if (i < piece.count) visit(i, offset);
    offset += comb.result_pitch;
  });
}

/// Calls `visit(tooth, offset)` with the place of each one's weights.
template <int kTeeth, class Visit>
HWY_INLINE void each_tooth(const Combing& job, const Comb& comb, const Piece& piece,
                           const SourceLine& line, const Visit& visit) {
  int64_t offset = (line.first_tap + comb.first_tap) * job.tap_pitch + piece.channel;
  unrolled<kTeeth>([&](auto i) ONNXGRAD_LAMBDA {
    visit(i, std::exchange(offset, offset + comb.tap_step * job.tap_pitch));
  });
}

template <int kTeeth>
HWY_NOINLINE void weigh_with(const Combing job, const Comb comb, const float* weights,
                             float* result) {
  each_piece(job, comb, [&](const Piece piece) ONNXGRAD_LAMBDA {
    Vector sums[kPositions];
    unrolled<kPositions>([&](auto i) ONNXGRAD_LAMBDA { sums[i] = splat(0); });
    if (comb.adds) {
      each_result(comb, piece, [&](auto i, int64_t at) ONNXGRAD_LAMBDA {
        sums[i] = load(result + at, piece.lanes);
      });
    }
    for (const SourceLine& line : job.lines) {
      Vector own[kTeeth];
      each_tooth<kTeeth>(job, comb, piece, line, [&](auto i, int64_t at) ONNXGRAD_LAMBDA {
        own[i] = load(weights + at, piece.lanes);
      });
      each_seen<kTeeth>(comb, piece, line.values,
                        [&](auto position, auto tooth, Vector seen)
                            ONNXGRAD_LAMBDA { multiply_add(seen, own[tooth], sums[position]); });
    }
    each_result(comb, piece, [&](auto i, int64_t at) ONNXGRAD_LAMBDA {
      store(sums[i], result + at, piece.lanes);
    });
  });
}

template <int kTeeth>
HWY_NOINLINE void correlate_with(const Combing job, const Comb comb, const float* gradient,
                                 float* totals) {
  each_piece(job, comb, [&](const Piece piece) ONNXGRAD_LAMBDA {
    Vector factors[kPositions];
    unrolled<kPositions>([&](auto i) ONNXGRAD_LAMBDA { factors[i] = splat(0); });
    each_result(comb, piece, [&](auto i, int64_t at) ONNXGRAD_LAMBDA {
      factors[i] = load(gradient + at, piece.lanes);
    });
    for (const SourceLine& line : job.lines) {
      Vector sums[kTeeth];
      unrolled<kTeeth>([&](auto i) ONNXGRAD_LAMBDA { sums[i] = splat(0); });
      each_seen<kTeeth>(comb, piece, line.values,
                        [&](auto position, auto tooth, Vector seen) ONNXGRAD_LAMBDA {
                          multiply_add(seen, factors[position], sums[tooth]);
                        });
      each_tooth<kTeeth>(job, comb, piece, line, [&](auto i, int64_t at) ONNXGRAD_LAMBDA {
        store(hn::Add(sums[i], load(totals + at, piece.lanes)), totals + at, piece.lanes);
      });
    }
  });
}

template <class Visit>
HWY_INLINE void with_teeth(const Comb& comb, const Visit& visit) {
  unrolled<Comb::kSizes.size()>([&](auto i) ONNXGRAD_LAMBDA {
    if (comb.teeth == Comb::kSizes[i]) visit(std::integral_constant<int, Comb::kSizes[i]>());
  });
}

void weigh(const Combing& job, const Comb& comb, const float* weights, float* result) {
  with_teeth(comb,
             [&](auto teeth) ONNXGRAD_LAMBDA { weigh_with<teeth>(job, comb, weights, result); });
}

void correlate(const Combing& job, const Comb& comb, const float* gradient, float* totals) {
  with_teeth(comb, [&](auto teeth)
                       ONNXGRAD_LAMBDA { correlate_with<teeth>(job, comb, gradient, totals); });
}

void fill_combs(Simd& simd) {
  simd.weigh = weigh;
  simd.correlate = correlate;
}

}  // namespace onnxgrad::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
const onnxgrad::cpu::Fillers onnxgrad::cpu::kCombs = ONNXGRAD_FOR_EACH_ISA(fill_combs);
#endif
