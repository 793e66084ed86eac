// Conv and ConvTranspose. Both lower to channels-last primitives, and ConvTranspose is the data
// gradient of a convolution.
#include "onnx/lower/ops/float8.hpp"
#include "onnx/lower/ops/window_attributes.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

/// Checks what both operators ask of their weight.
WindowAttributes conv_attributes(Node& node) {
  const Value x = node.input(0);
  const Value weight = node.input(1);
  if (weight.rank() != x.rank()) {
    fail("the input {} and the weight {} must have the same rank", x.shape(), weight.shape());
  }
  if (!is_scaled_fp8_op(node) && (!is_float(x.dtype()) || x.dtype() != weight.dtype())) {
    fail("the input and the weight must be floats of one type, but are {} and {}", x.dtype(),
         weight.dtype());
  }
  const Shape kernel(weight.shape().begin() + 2, weight.shape().end());
  if (const auto given = node.integers("kernel_shape"); given && *given != kernel) {
    fail("kernel_shape is {}, but the weight's shape is {}", *given, weight.shape());
  }
  WindowAttributes attributes(node, kernel);
  const int64_t groups = attributes.window.groups = node.integer("group", 1);
  if (groups < 1) fail("group is {}, but must be at least 1", groups);
  if (x.size(1) % groups != 0) {
    fail("group is {}, which does not divide the {} input channels (the weight's shape is {})",
         groups, x.size(1), weight.shape());
  }
  ConvOptions options = node.lowering().conv_options();
  for (const auto& [attribute, key] :
       {std::pair("__partials_type", "partials"), {"__algorithm", "algorithm"}}) {
    if (node.proto().find(attribute) != nullptr)
      within(attribute, [&, a = attribute, k = key] { options.set(k, node.text(a, "")); });
  }
  attributes.window.half_sums = options.partials == ConvOptions::Partials::Half;
  attributes.window.direct = options.algorithm == ConvOptions::Algorithm::Direct;
  return attributes;
}

/// From ONNX's [filters, channels, taps...] to [taps..., channels, filters].
Value taps_first(Value weight) { return move_axis(move_axis(weight, 1, -1), 0, -1); }

DType product_type(Value x) { return is_float8(x.dtype()) ? DType::Float32 : x.dtype(); }

/// Applies the bias or the FP8 scale, and converts back to channels-first.
Value finished(Node& node, Value y) {
  if (is_scaled_fp8_op(node)) return channels_first(scaled_result(node, y));
  if (const Value bias = node.optional(2)) {
    if (bias.shape() != Shape{y.size(-1)}) {
      fail("there are {} output channels, but the bias has the shape {}", y.size(-1), bias.shape());
    }
    y = y + bias;
  }
  return channels_first(y);
}

Value convolve(Node& node) {
  const Value x = channels_last(node.input(0));
  const Value weight = node.input(1);
  WindowAttributes attributes = conv_attributes(node);
  const int64_t groups = attributes.window.groups;
  if (x.size(-1) / groups != weight.size(1)) {
    fail("group is {0}, so the weight needs {1} / {0} = {2} input channels, but its shape is {3}",
         groups, x.size(-1), x.size(-1) / groups, weight.shape());
  }
  if (weight.size(0) % groups != 0) {
    fail("group is {}, which does not divide the {} output channels of the weight {}", groups,
         weight.size(0), weight.shape());
  }
  const Shape positions = attributes.slide_over(positions_of(x));
  return finished(node, conv(x, taps_first(weight), attributes.window, positions, product_type(x)));
}

Value convolve_transposed(Node& node) {
  const Value x = channels_last(node.input(0));
  const Value weight = node.input(1);
  WindowAttributes attributes = conv_attributes(node);
  const Window& window = attributes.window;
  if (x.size(-1) != weight.size(0)) {
    fail("the input has {} channels, but the weight's shape is {}", x.size(-1), weight.shape());
  }
  const size_t rank = window.kernel.size();
  const Integers extra = per_axis(node, "output_padding", rank, 0, 0);
  Shape wanted = node.integers("output_shape").value_or(Integers());
  if (wanted.size() == rank + 2) wanted.erase(wanted.begin(), wanted.begin() + 2);
  if (!wanted.empty() && wanted.size() != rank)
    fail("output_shape {} needs {} sizes", wanted, rank);
  check_shape(wanted);
  Shape positions = positions_of(x);
  for (int axis = 0; axis < window.rank(); ++axis) {
    const int64_t size = positions[axis];
    const int64_t whole = (size - 1) * window.strides[axis] + window.extent(axis) + extra[axis];
    const bool same =
        attributes.auto_pad == AutoPad::SameUpper || attributes.auto_pad == AutoPad::SameLower;
    positions[axis] = whole - window.pads[axis] - attributes.end_pads[axis];
    if (!wanted.empty() || same) {
      positions[axis] = wanted.empty() ? size * window.strides[axis] : wanted[axis];
      attributes.split_padding(axis, std::max<int64_t>(whole - positions[axis], 0));
    }
    if (positions[axis] <= 0 || size == 0) {
      fail("the output would be empty: spatial axis {} has size {}, and would get {}", axis, size,
           positions[axis]);
    }
  }
  return finished(node, conv_data_grad(x, taps_first(weight), window, positions, product_type(x)));
}

}  // namespace

void add_convolutions(Registry& registry) {
  registry.add("Conv", "dw", convolve);
  registry.add("ConvTranspose", "dw", convolve_transposed);
}

}  // namespace onnxgrad::onnx
