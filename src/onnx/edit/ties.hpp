// Weight tying: finds shared weights that an exporter wrote twice, and makes them one again.
#pragma once

#include "onnx/parameters/weights.hpp"

namespace onnxgrad::onnx {

/// Pairs of matrices among the parameters that are equal, or each other's transpose.
std::vector<std::pair<std::string, std::string>> find_copies(const Weights& weights);

/// An embedding table, and an output layer's weight that is a copy of it. Only such pairs are tied
/// automatically: other equal weights may just share their initial values, as cloned blocks do.
struct SharedEmbedding {
  const Weight *table, *copy;
  bool is_transposed;
};
std::vector<SharedEmbedding> find_shared_embeddings(const Weights& weights);

/// Replaces the weight `copy` by an Identity or Transpose of `kept`.
void tie(GraphProto& graph, Weights& weights, const std::string& kept, const std::string& copy);

}  // namespace onnxgrad::onnx
