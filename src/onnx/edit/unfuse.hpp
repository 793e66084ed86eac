// Undoes the layer and activation fusions that ONNX Runtime's optimizer writes into a model.
#pragma once

#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

/// Replaces FusedConv, FusedGemm and their kin by the standard nodes that they were made from, so
/// that heads, LoRA and the rules for parameters need not know of them.
void unfuse_layers(ModelProto& model);

}  // namespace onnxgrad::onnx
