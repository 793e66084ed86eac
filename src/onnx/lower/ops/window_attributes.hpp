// The attributes that convolutions and pools share.
#pragma once

#include "onnx/lower/node.hpp"

namespace onnxgrad::onnx {

enum class AutoPad : uint8_t { NotSet, Valid, SameUpper, SameLower };

struct WindowAttributes {
  /// Reads and checks the strides, dilations and pads.
  WindowAttributes(Node& node, const Shape& kernel);
  /// Settles automatic pads for an image of `sizes`, and returns the output's sizes.
  Shape slide_over(const Shape& sizes, bool ceil_mode = false);
  void split_padding(int axis, int64_t total);

  ir::Window window;
  Integers end_pads;
  AutoPad auto_pad;
};

/// A list with `count` numbers, none below `lowest`.
Integers per_axis(Node& node, const char* name, size_t count, int64_t fallback, int64_t lowest);

/// Refuses an image without a spatial axis.
ir::Value channels_last(ir::Value image);
inline ir::Value channels_first(ir::Value image) { return ir::move_axis(image, -1, 1); }

}  // namespace onnxgrad::onnx
