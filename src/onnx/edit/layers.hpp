// Finds a model's linear and convolution layers, which LoRA adapts and a new head replaces.
#pragma once

#include "graph/graph.hpp"
#include "onnx/parameters/weights.hpp"

namespace onnxgrad::onnx {

/// A matmul or convolution with a constant weight, which may be quantized.
struct Layer {
  std::vector<std::string>
      names;  // The stored weight, the values derived from it, and then the node.
  NodeProto node;
  std::string input, result;  // The float values, outside any quantization around the node.
  ir::Type weight;            // For a matmul, [inputs, outputs].
  int64_t groups = 1;
  bool is_shared = false;
  /// Within a subgraph or fused attention, there is no place for a branch. The adapter is then
  /// added to the float weight itself, whose name is `result`.
  bool adapts_weight = false;

  bool convolves() const { return node.op_type.starts_with("Conv"); }
};

std::vector<Layer> find_layers(const ModelProto& model, const Weights& weights,
                               const ir::Evaluator& evaluator);

}  // namespace onnxgrad::onnx
