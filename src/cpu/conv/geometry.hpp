// The geometry of a sliding window, forwards and transposed, always on three axes.
#pragma once

#include "cpu/kernels.hpp"

namespace onnxgrad::cpu {

/// Some evenly spaced positions along one axis of the result, and what each of them reads.
struct AxisGeometry {
  int64_t count = 1, first = 0, step = 1;  // Position `i` is `first + i * step` of the result.
  int64_t source_size = 1, stride = 1, dilation = 1, origin = 0;
  int64_t taps = 1, first_tap = 0,
          tap_step = 1;  // Tap `t` is the window's `first_tap + t * tap_step`.

  int64_t source(int64_t position, int64_t tap) const {
    return origin + position * stride + tap * dilation;
  }
  int64_t window_tap(int64_t tap) const { return first_tap + tap * tap_step; }
  /// The taps that fall inside the source.
  Range inside(int64_t position) const;
  /// The position after `position` at which those first change.
  int64_t next_change(int64_t position) const;
  /// Runs of its positions, each with only the taps that fall inside the source.
  std::vector<AxisGeometry> without_padding() const;
  /// With positions for taps, and taps for positions.
  AxisGeometry exchanged() const {
    return {taps, first_tap, tap_step, source_size, dilation, stride, origin, count, first, step};
  }
};

/// What has one element for each filter at each position of a step's window.
inline const ir::View& filtered_image_of(const ir::Launch& launch) {
  return launch.op == ir::Op::ConvWeightGrad ? launch.inputs[1] : launch.product;
}

using Phases = std::array<std::vector<AxisGeometry>, 3>;
/// Each choice of one for each axis.
std::vector<std::array<AxisGeometry, 3>> combinations(const Phases& phases);

using Sizes = std::array<int64_t, 3>;

struct ConvGeometry {
  /// From an image to its window positions or, if `transposed`, back. With a stride, positions
  /// of the image differ in the taps that reach them. Each phase is those that share their taps, so
  /// no zeros are ever multiplied.
  ConvGeometry(const ir::Window& window, const Shape& source_shape, const Shape& result_shape,
               bool transposed);

  int64_t tap_number(int64_t depth, int64_t height, int64_t width) const {
    return (depth * kernel[1] + height) * kernel[2] + width;
  }

  /// All taps and positions of the last axis.
  std::vector<DepthwiseRow> row_passes(int64_t channels) const;

  Sizes kernel, source, result;
  Phases phases;
};

/// Of any pass of convolution or pooling.
ConvGeometry geometry_of(const ir::Launch& launch);

}  // namespace onnxgrad::cpu
