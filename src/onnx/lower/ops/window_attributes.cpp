// Checking windows, and working out pads and output sizes.
#include "onnx/lower/ops/window_attributes.hpp"

namespace onnxgrad::onnx {
namespace {

constexpr int64_t kLargest = 1 << 24;  // Keeps all products of these numbers far from overflow.

}  // namespace

Integers per_axis(Node& node, const char* name, size_t count, int64_t fallback, int64_t lowest) {
  Integers values = node.integers(name).value_or(Integers());
  if (values.empty()) values.assign(count, fallback);
  if (values.size() != count) fail("{} is {}, but must have {} numbers", name, values, count);
  for (const int64_t value : values) {
    if (value < lowest || value > kLargest) {
      fail("{} is {}, but each must be from {} to {}", name, values, lowest, kLargest);
    }
  }
  return values;
}

ir::Value channels_last(ir::Value image) {
  if (image.rank() < 3) {
    fail("the input needs a batch, a channel and a spatial axis, but its shape is {}",
         image.shape());
  }
  return ir::move_axis(image, 1, -1);
}

WindowAttributes::WindowAttributes(Node& node, const Shape& kernel)
    : auto_pad(static_cast<AutoPad>(
          node.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"}))) {
  const size_t rank = kernel.size();
  within("the kernel", [&] { check_shape(kernel); });
  if (element_count(kernel) <= 0) fail("the kernel {} is empty", kernel);
  Integers pads = per_axis(node, "pads", 2 * rank, 0, -kLargest);
  if (auto_pad != AutoPad::NotSet) pads.assign(2 * rank, 0);
  end_pads.assign(pads.begin() + std::ssize(kernel), pads.end());
  pads.resize(rank);
  window = {kernel, per_axis(node, "strides", rank, 1, 1), per_axis(node, "dilations", rank, 1, 1),
            pads};
}

void WindowAttributes::split_padding(int axis, int64_t total) {
  const int64_t smaller = total >> 1;
  window.pads[axis] = auto_pad == AutoPad::SameUpper ? smaller : total - smaller;
  end_pads[axis] = total - window.pads[axis];
}

Shape WindowAttributes::slide_over(const Shape& sizes, bool ceil_mode) {
  Shape positions;
  for (int axis = 0; axis < window.rank(); ++axis) {
    const int64_t stride = window.strides[axis];
    const int64_t extent = window.extent(axis);
    if (auto_pad == AutoPad::SameUpper || auto_pad == AutoPad::SameLower) {
      const int64_t needed = (ceil_div(sizes[axis], stride) - 1) * stride + extent;
      split_padding(axis, std::max<int64_t>(needed - sizes[axis], 0));
    }
    const int64_t start = window.pads[axis];
    const bool rounds_up = ceil_mode && auto_pad == AutoPad::NotSet;
    const int64_t room =
        start + sizes[axis] + end_pads[axis] - extent + (rounds_up ? stride - 1 : 0);
    if (room < 0 || sizes[axis] == 0) {
      fail(
          "the output would be empty: spatial axis {} has size {} and pads {} and {}, but the "
          "window spans {}",
          axis, sizes[axis], start, end_pads[axis], extent);
    }
    int64_t count = room / stride + 1;
    // No window starts in the padding at the end.
    if (rounds_up && count > 1 && (count - 1) * stride >= start + sizes[axis]) --count;
    positions.push_back(count);
  }
  return positions;
}

}  // namespace onnxgrad::onnx
