// Inlines the model-local functions (FunctionProto) of an ONNX file.
#pragma once

#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

/// Replaces each call by the function's body, unless an operator of that name is registered.
void inline_functions(ModelProto& model);

}  // namespace onnxgrad::onnx
