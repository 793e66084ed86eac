// LoRA (Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models", 2021) as an edit of the
// ONNX graph. A layer y = x W becomes y = x W + (alpha / rank) * x A B, with W[K, N], A[K, rank]
// and B[rank, N]. An export merges the low-rank branch into W where it can.
#pragma once

#include "onnx/edit/layers.hpp"

namespace onnxgrad::onnx {

/// One low-rank branch. The strings are the names of values in the graph.
struct Adapter {
  std::string base, result;  // The layer's own result, and its sum with the branch.
  /// A, B and the scalar alpha / rank, which includes a Gemm's own alpha.
  std::string down, up, scale;
  std::vector<std::string> made;  // The outputs of the branch's nodes.
  int64_t rank;
  double alpha;  // Recovered from `scale`, so it includes that tensor's rounding.
  /// The branch is added to the weight, W + scale * A B, and `base` names W. See Layer.
  bool adapts_weight = false;
};

struct AdapterOptions {
  int64_t rank;
  double alpha;
  uint64_t seed;
};

/// Finds the adapters in a saved model, and marks their weights as Weight::Adapter.
std::vector<Adapter> find_adapters(const GraphProto& graph, Weights& weights);

/// Adds an adapter to each layer that has none. B starts at zero, so the outputs do not change.
void add_adapters(ModelProto& model, Weights& weights, std::vector<Adapter>& adapters,
                  const std::vector<Layer>& layers, const AdapterOptions& options);

/// Removes an adapter, and discards what it has learned.
void remove_adapter(ModelProto& model, Weights& weights, const Adapter& adapter);

/// Returns a copy with the adapters merged into their weights. A branch stays where the weight is
/// quantized, computed or shared.
ModelProto merge_adapters(const ModelProto& model, const Weights& weights,
                          const std::vector<Adapter>& adapters, const ir::Evaluator& evaluator);

}  // namespace onnxgrad::onnx
