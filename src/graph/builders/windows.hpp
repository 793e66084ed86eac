// Pooling, and the sliding windows that it shares with convolution. Images are channels-last.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// An image's sizes along its spatial axes.
Shape positions_of(Value image);
Shape image_shape(int64_t batch, const Shape& positions, int64_t channels);

/// Whether devices have a kernel for this. If not, builders write out the definition.
bool has_window_kernel(DType dtype, const Window& window);
/// For each tap in row-major order, what it reads at each of `positions`.
Values tap_views(Value image, const Window& window, const Shape& positions, double fill);
/// The opposite: adds each tap's share to the place that it reads, in an image of `positions`.
Value sum_tap_terms(const Values& terms, const Window& window, const Shape& positions);

struct Maximum {
  Value value;
  Value tap;  // The first tap that holds it.
};
Maximum max_pool(Value image, const Window& window, const Shape& positions);
Value sum_pool(Value image, const Window& window, const Shape& positions);

}  // namespace onnxgrad::ir
