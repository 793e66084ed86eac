// The index arithmetic of sliding windows, for all passes of convolution and pooling. Images are
// channels-last, and always have three spatial axes here (depth, height, width): missing ones have
// size 1. A tap is one position within the window. The "source" is the image that a pass reads, and
// the "result" the one that it writes, so a data gradient's source is the output's gradient.
#pragma once

#include "cpu/kernels.hpp"

namespace onnxgrad::cpu {

/// Evenly spaced positions along one axis of the result, and the source position that each of their
/// taps reads.
struct AxisGeometry {
  int64_t count = 1, first = 0, step = 1;  // Position `i` is `first + i * step` of the result.
  int64_t source_size = 1, stride = 1, dilation = 1, origin = 0;
  // Tap `t` here is tap `first_tap + t * tap_step` of the whole window.
  int64_t taps = 1, first_tap = 0, tap_step = 1;

  int64_t source(int64_t position, int64_t tap) const {
    return origin + position * stride + tap * dilation;
  }
  int64_t window_tap(int64_t tap) const { return first_tap + tap * tap_step; }
  /// The taps of `position` that fall inside the source, and not in the padding.
  Range inside(int64_t position) const;
  /// The end of a run from `position` on over which `inside` stays the same. A position that
  /// touches padding is a run by itself.
  int64_t next_change(int64_t position) const;
  /// Cuts the positions into runs that each keep only their taps inside the source, and so read no
  /// padding.
  std::vector<AxisGeometry> without_padding() const;
  /// Swaps the roles of positions and taps, as a weight gradient does.
  AxisGeometry exchanged() const {
    return {taps, first_tap, tap_step, source_size, dilation, stride, origin, count, first, step};
  }
};

/// The image with one channel per filter: the launch's result or, for a weight gradient, the
/// output's gradient.
inline const ir::View& filtered_image_of(const ir::Launch& launch) {
  return launch.op == ir::Op::ConvWeightGrad ? launch.inputs[1] : launch.product;
}

/// For each axis, the sets of positions that are computed separately.
using Phases = std::array<std::vector<AxisGeometry>, 3>;
/// The Cartesian product of the three axes' phases.
std::vector<std::array<AxisGeometry, 3>> combinations(const Phases& phases);

using Sizes = std::array<int64_t, 3>;

struct ConvGeometry {
  /// Maps an image to the window's output or, if `transposed`, back, as for a data gradient. In
  /// that direction a stride makes positions differ in which taps reach them. So they are grouped
  /// into phases by their remainder modulo the stride, each of which is a stride-1 convolution with
  /// some of the taps, and no inserted zeros are ever multiplied.
  ConvGeometry(const ir::Window& window, const Shape& source_shape, const Shape& result_shape,
               bool transposed);

  int64_t tap_number(int64_t depth, int64_t height, int64_t width) const {
    return (depth * kernel[1] + height) * kernel[2] + width;
  }

  /// Depthwise row passes that together cover all taps and positions of the last axis.
  std::vector<DepthwiseRow> row_passes(int64_t channels) const;

  Sizes kernel, source, result;
  Phases phases;
};

/// The geometry of a convolution, a pooling, or one of their gradients.
ConvGeometry geometry_of(const ir::Launch& launch);

}  // namespace onnxgrad::cpu
