// A model's own functions.
#pragma once

#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

/// Puts the body in the place of each call, unless an operator of that name is registered.
void inline_functions(ModelProto& model);

}  // namespace onnxgrad::onnx
