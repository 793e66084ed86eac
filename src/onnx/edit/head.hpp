// A new last layer for a classifier.
#pragma once

#include "graph/graph.hpp"
#include "onnx/parameters/weights.hpp"

namespace onnxgrad::onnx {

struct NewHead {
  int64_t classes;
  uint64_t seed = 0;
  /// Whether it is added behind a backbone, and not put in the place of a last layer.
  bool is_pooled = false;
  bool keeps_positions = false;  // Such a head is then for each position, as a tagger's.
  /// For each class, the output of the old head whose weights it takes, or -1.
  std::vector<int64_t> kept{};
};

/// Returns the names of the new weights. If it refuses, nothing has changed.
std::vector<std::string> replace_head(ModelProto& model, Weights& weights, const NewHead& head,
                                      const ir::Evaluator& evaluator);

// In pooled_head.cpp.
/// Whether an output is a layer's result, with no activation or norm after it.
bool ends_in_layer(const GraphProto& graph, const std::string& output);
/// Whether its last operator, such as a ReLU, gives nothing below zero.
bool ends_in_rectifier(const GraphProto& graph, const std::string& output);

struct Features {
  std::string output;
  int64_t width;
  bool has_positions;

  /// Whether they cannot be the scores of that many classes, as after SqueezeNet's final ReLU.
  bool differ_from(int64_t classes) const;
  /// For labels that are one for each sample.
  bool need_head(int64_t classes) const { return has_positions || differ_from(classes); }
};
/// The first float output, unless it is a layer's result, or probabilities that are made from one.
std::optional<Features> features_of(const ModelProto& model, const Weights& weights,
                                    const ir::Evaluator& evaluator);
/// The mean over positions, and a linear layer. Its result, "logits", becomes the first output.
std::vector<std::string> add_pooled_head(ModelProto& model, Weights& weights, const NewHead& head,
                                         const ir::Evaluator& evaluator);

}  // namespace onnxgrad::onnx
