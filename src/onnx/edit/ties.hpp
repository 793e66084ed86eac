// Weights that an exporter wrote twice.
#pragma once

#include "onnx/parameters/weights.hpp"

namespace onnxgrad::onnx {

/// Pairs of matrices among the parameters that are equal, or each other's transpose.
std::vector<std::pair<std::string, std::string>> find_copies(const Weights& weights);

/// An embedding, and the weight of an output layer that is a copy of it. Other weights that are
/// equal may only have started so, as the layers of a cloned block do.
struct SharedEmbedding {
  const Weight *table, *copy;
  bool is_transposed;
};
std::vector<SharedEmbedding> find_shared_embeddings(const Weights& weights);

/// Replaces the weight `copy` by a node that makes it from `kept`.
void tie(GraphProto& graph, Weights& weights, const std::string& kept, const std::string& copy);

}  // namespace onnxgrad::onnx
