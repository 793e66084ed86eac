// A new last layer for a classifier.
#pragma once

#include "graph/graph.hpp"
#include "onnx/weights.hpp"

namespace onnxgrad::onnx {

struct NewHead {
  int64_t classes;
  uint64_t seed = 0;
  /// Whether it is added behind a backbone, and not put in the place of a last layer.
  bool is_pooled = false;
  /// For each class, the output of the old head whose weights it takes, or -1.
  std::vector<int64_t> kept{};
};

/// Returns the names of the new weights. If it refuses, nothing has changed.
std::vector<std::string> replace_head(ModelProto& model, Weights& weights, const NewHead& head,
                                      const ir::Evaluator& evaluator);

// In pooled_head.cpp.
/// Whether an output is a layer's result, with no activation or norm after it.
bool ends_in_layer(const GraphProto& graph, const std::string& output);
/// Whether the first float output is features: it ends neither in a layer nor in a softmax or
/// sigmoid, and it has positions or is far wider than `classes`.
bool is_backbone(const ModelProto& model, const Weights& weights, int64_t classes,
                 const ir::Evaluator& evaluator);
/// The mean over positions, and a linear layer. Its result, "logits", becomes the first output.
std::vector<std::string> add_pooled_head(ModelProto& model, Weights& weights, const NewHead& head,
                                         const ir::Evaluator& evaluator);

}  // namespace onnxgrad::onnx
