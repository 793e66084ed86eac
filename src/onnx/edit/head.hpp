// Gives a model a new classifier head for fine-tuning, either in place of its last layer (head.cpp)
// or after a backbone that has none (pooled_head.cpp).
#pragma once

#include "graph/graph.hpp"
#include "onnx/parameters/weights.hpp"

namespace onnxgrad::onnx {

struct NewHead {
  int64_t classes;  // A detector with a class for "no object" gets one more output.
  uint64_t seed = 0;
  /// Whether the head is appended to a backbone, instead of replacing a last layer.
  bool is_pooled = false;
  bool keeps_positions = false;  // An appended head skips pooling, to classify each position.
  /// For each class, the output of the old head whose weights it takes, or -1.
  std::vector<int64_t> kept{};
};

/// Returns the names of the new weights. On failure, the model is unchanged.
std::vector<std::string> replace_head(ModelProto& model, Weights& weights, const NewHead& head,
                                      const ir::Evaluator& evaluator);

// In pooled_head.cpp.
/// Whether an output is a layer's result, with no activation or norm after it.
bool ends_in_layer(const GraphProto& graph, const std::string& output);
/// Whether an output's last operator, such as a ReLU, is never negative.
bool ends_in_rectifier(const GraphProto& graph, const std::string& output);

bool ends_in_sigmoid(const GraphProto& graph, const std::string& output);

/// An output that may hold features: `width` of them for each sample, or for each position.
struct Features {
  std::string output;
  int64_t width;
  bool has_positions;

  /// Whether the width rules out that these are scores for `classes` classes. Scores can look like
  /// features, as they do after SqueezeNet's final ReLU.
  bool differ_from(int64_t classes) const;
  /// Whether a head is needed, given one label for each sample.
  bool need_head(int64_t classes) const { return has_positions || differ_from(classes); }
};
/// The first float output, unless it is a layer's result, or probabilities that are made from one.
std::optional<Features> features_of(const ModelProto& model, const Weights& weights,
                                    const ir::Evaluator& evaluator);
/// Appends a mean over positions and a linear layer, whose result, "logits", becomes the first
/// output. Returns the names of the new weights.
std::vector<std::string> add_pooled_head(ModelProto& model, Weights& weights, const NewHead& head,
                                         const ir::Evaluator& evaluator);

}  // namespace onnxgrad::onnx
