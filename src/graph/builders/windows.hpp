// Pooling, and the sliding windows that it shares with convolution. Images are channels-last, and a
// tap is one position within the window.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// An image's sizes along its spatial axes.
Shape positions_of(Value image);
Shape image_shape(int64_t batch, const Shape& positions, int64_t channels);

/// Whether devices have a kernel for this. If not, builders write out the definition.
bool has_window_kernel(DType dtype, const Window& window);
/// One strided view for each tap, in row-major order: [batch, positions..., channels] of the image
/// padded with `fill`. `positions` is the output's spatial shape.
Values tap_views(Value image, const Window& window, const Shape& positions, double fill);
/// The adjoint of tap_views (col2im): adds each tap's term at the pixels that the tap reads, in an
/// image whose spatial shape is `positions`.
Value sum_tap_terms(const Values& terms, const Window& window, const Shape& positions);

struct Maximum {
  Value value;
  Value tap;  // The first tap that holds it.
};
Maximum max_pool(Value image, const Window& window, const Shape& positions);
Value sum_pool(Value image, const Window& window, const Shape& positions);

}  // namespace onnxgrad::ir
