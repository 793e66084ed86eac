// Rewriting a model so that any runtime takes it.
#pragma once

#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

/// Spells out PopART's operators, scaled FP8 products, and operators that were registered with a
/// definition. The opset rises only as far as those need. The result shares the tensors.
ModelProto standard_form(ModelProto model);

}  // namespace onnxgrad::onnx
