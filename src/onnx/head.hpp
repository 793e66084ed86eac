// A new last layer for a classifier.
#pragma once

#include "graph/graph.hpp"
#include "onnx/weights.hpp"

namespace onnxgrad::onnx {

/// Returns the names of the new weights. If it refuses, nothing has changed.
std::vector<std::string> replace_head(ModelProto& model, Weights& weights, int64_t classes,
                                      uint64_t seed, const ir::Evaluator& evaluator);

}  // namespace onnxgrad::onnx
