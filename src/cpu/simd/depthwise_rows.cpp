// The row pass of depthwise convolution and sum pooling on NHWC images (see DepthwiseRow), and its
// weight gradient. It is vectorized across channels. Eight output positions and up to seven taps
// stay in registers, so each input element is loaded once for all the taps that read it.
#include "cpu/simd/targets.hpp"

#define HWY_TARGET_INCLUDE "cpu/simd/depthwise_rows.cpp"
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

/// One register tile of a row pass: `count` positions, at most kPositions, by one vector of
/// channels.
struct Piece {
  int64_t count, channel, lanes;
  int64_t source_offset, result_offset;
  uint32_t inside;  // Bit i is set if the tile's i-th input pixel is inside the image, not padding.
};

template <class Visit>
HWY_INLINE void each_piece(const DepthwiseLines& job, const DepthwiseRow& pass,
                           const Visit& visit) {
  for (int64_t first = 0; first < pass.positions; first += kPositions) {
    const int64_t count = std::min<int64_t>(pass.positions - first, kPositions);
    const auto below = [&](int64_t end) {
      return (1U << std::clamp<int64_t>(end - first, 0, 16)) - 1;
    };
    const uint32_t inside = below(pass.end) & ~below(pass.first);
    each_vector(job.channels, [&](int64_t channel, int64_t lanes) ONNXGRAD_LAMBDA {
      job.prefetcher->advance(count * lanes);
      visit(Piece{count, channel, lanes, pass.source_offset + first * pass.source_pitch + channel,
                  pass.result_offset + first * pass.result_pitch + channel, inside});
    });
  }
}

/// Loads each input pixel that the piece reads from `line` once, and calls `visit(position,
/// row_tap, pixel)` for every position and tap that use it.
template <int kRowTaps, class Visit>
HWY_INLINE void each_seen(const DepthwiseRow& pass, const Piece& piece, const float* line,
                          const Visit& visit) {
  // This is an integer, since the address of a padding pixel may lie outside the array, where
  // pointer arithmetic is undefined.
  auto address = reinterpret_cast<uintptr_t>(line) + piece.source_offset * sizeof(float);
  uint32_t inside = piece.inside;
  unrolled<kPositions + kRowTaps - 1>([&](auto index) ONNXGRAD_LAMBDA {
    conceal(inside), conceal(address);
    if (HWY_LIKELY((inside & 1U << index) != 0)) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      const Vector seen = load(reinterpret_cast<const float*>(address), piece.lanes);
      unrolled<kRowTaps>([&](auto row_tap) ONNXGRAD_LAMBDA {
        constexpr int kPosition = decltype(index)() - decltype(row_tap)();
        if constexpr (kPosition >= 0 && kPosition < kPositions)
          visit(std::integral_constant<int, kPosition>(), row_tap, seen);
      });
    }
    address += pass.source_pitch * sizeof(float);
  });
}

/// Calls `visit(position, offset in the result)` for each of the piece's positions.
template <class Visit>
HWY_INLINE void each_result(const DepthwiseRow& pass, const Piece& piece, const Visit& visit) {
  int64_t offset = piece.result_offset;
  unrolled<kPositions>([&](auto i) ONNXGRAD_LAMBDA {
    conceal(offset);
    if (i < piece.count) visit(i, offset);
    offset += pass.result_pitch;
  });
}

/// Calls `visit(row_tap, offset of its weights)` for each tap of the pass.
template <int kRowTaps, class Visit>
HWY_INLINE void each_row_tap(const DepthwiseLines& job, const DepthwiseRow& pass,
                             const Piece& piece, const SourceLine& line, const Visit& visit) {
  int64_t offset = (line.first_tap + pass.first_tap) * job.tap_pitch + piece.channel;
  unrolled<kRowTaps>([&](auto i) ONNXGRAD_LAMBDA {
    visit(i, std::exchange(offset, offset + pass.tap_step * job.tap_pitch));
  });
}

/// result[p] (+)= sum over lines and taps t of weights[t] * x[p + t], for each channel.
template <int kRowTaps>
HWY_NOINLINE void forward_pass(const DepthwiseLines job, const DepthwiseRow pass,
                               const float* weights, float* result) {
  each_piece(job, pass, [&](const Piece piece) ONNXGRAD_LAMBDA {
    Vector sums[kPositions];
    unrolled<kPositions>([&](auto i) ONNXGRAD_LAMBDA { sums[i] = splat(0); });
    if (pass.adds) {
      each_result(pass, piece, [&](auto i, int64_t at) ONNXGRAD_LAMBDA {
        sums[i] = load(result + at, piece.lanes);
      });
    }
    for (const SourceLine& line : job.lines) {
      Vector own[kRowTaps];
      each_row_tap<kRowTaps>(job, pass, piece, line, [&](auto i, int64_t at) ONNXGRAD_LAMBDA {
        own[i] = load(weights + at, piece.lanes);
      });
      each_seen<kRowTaps>(pass, piece, line.values,
                          [&](auto position, auto row_tap, Vector seen) ONNXGRAD_LAMBDA {
                            multiply_add(seen, own[row_tap], sums[position]);
                          });
    }
    each_result(pass, piece, [&](auto i, int64_t at) ONNXGRAD_LAMBDA {
      store(sums[i], result + at, piece.lanes);
    });
  });
}

/// totals[t] += sum over positions p of gradient[p] * x[p + t], for each line and channel.
template <int kRowTaps>
HWY_NOINLINE void weight_gradient_pass(const DepthwiseLines job, const DepthwiseRow pass,
                                       const float* gradient, float* totals) {
  each_piece(job, pass, [&](const Piece piece) ONNXGRAD_LAMBDA {
    Vector factors[kPositions];
    unrolled<kPositions>([&](auto i) ONNXGRAD_LAMBDA { factors[i] = splat(0); });
    each_result(pass, piece, [&](auto i, int64_t at) ONNXGRAD_LAMBDA {
      factors[i] = load(gradient + at, piece.lanes);
    });
    for (const SourceLine& line : job.lines) {
      Vector sums[kRowTaps];
      unrolled<kRowTaps>([&](auto i) ONNXGRAD_LAMBDA { sums[i] = splat(0); });
      each_seen<kRowTaps>(pass, piece, line.values,
                          [&](auto position, auto row_tap, Vector seen) ONNXGRAD_LAMBDA {
                            multiply_add(seen, factors[position], sums[row_tap]);
                          });
      each_row_tap<kRowTaps>(job, pass, piece, line, [&](auto i, int64_t at) ONNXGRAD_LAMBDA {
        store(hn::Add(sums[i], load(totals + at, piece.lanes)), totals + at, piece.lanes);
      });
    }
  });
}

/// Calls `visit` with `pass.row_taps` as a compile-time constant.
template <class Visit>
HWY_INLINE void with_row_taps(const DepthwiseRow& pass, const Visit& visit) {
  unrolled<DepthwiseRow::kSizes.size()>([&](auto i) ONNXGRAD_LAMBDA {
    if (pass.row_taps == DepthwiseRow::kSizes[i])
      visit(std::integral_constant<int, DepthwiseRow::kSizes[i]>());
  });
}

void depthwise(const DepthwiseLines& job, const DepthwiseRow& pass, const float* weights,
               float* result) {
  with_row_taps(pass, [&](auto row_taps)
                          ONNXGRAD_LAMBDA { forward_pass<row_taps>(job, pass, weights, result); });
}

void depthwise_weight_gradient(const DepthwiseLines& job, const DepthwiseRow& pass,
                               const float* gradient, float* totals) {
  with_row_taps(pass, [&](auto row_taps) ONNXGRAD_LAMBDA {
    weight_gradient_pass<row_taps>(job, pass, gradient, totals);
  });
}

void fill_depthwise_rows(Simd& simd) {
  simd.depthwise = depthwise;
  simd.depthwise_weight_gradient = depthwise_weight_gradient;
}

}  // namespace onnxgrad::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
const onnxgrad::cpu::Fillers onnxgrad::cpu::kDepthwiseRows =
    ONNXGRAD_FOR_EACH_ISA(fill_depthwise_rows);
#endif
