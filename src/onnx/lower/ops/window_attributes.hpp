// The attributes that convolutions and pools share.
#pragma once

#include "onnx/lower/node.hpp"

namespace onnxgrad::onnx {

enum class AutoPad : uint8_t { NotSet, Valid, SameUpper, SameLower };

struct WindowAttributes {
  /// Reads and checks the strides, dilations and pads.
  WindowAttributes(Node& node, const Shape& kernel);
  /// Resolves auto_pad for an input of spatial shape `sizes`, and returns the output's spatial
  /// shape.
  Shape slide_over(const Shape& sizes, bool ceil_mode = false);
  void split_padding(int axis, int64_t total);

  ir::Window window;
  Integers end_pads;
  AutoPad auto_pad;
};

/// Reads an attribute of `count` integers, none below `lowest`. If absent, each is `fallback`.
Integers per_axis(Node& node, const char* name, size_t count, int64_t fallback, int64_t lowest);

/// NCHW to NHWC, for any number of spatial axes. Fails if there is none.
ir::Value channels_last(ir::Value image);
inline ir::Value channels_first(ir::Value image) { return ir::move_axis(image, -1, 1); }

}  // namespace onnxgrad::onnx
