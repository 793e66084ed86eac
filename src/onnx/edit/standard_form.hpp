// Rewrites a model into standard ONNX operators for export, so that other runtimes can load it.
#pragma once

#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

/// Expands PopART's operators, scaled FP8 matmuls and convolutions, and custom operators that have
/// a definition. The opset is raised only as far as those need. The result shares its tensors with
/// `model`.
ModelProto standard_form(ModelProto model);

}  // namespace onnxgrad::onnx
