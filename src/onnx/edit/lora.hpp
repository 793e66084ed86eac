// LoRA: a thin branch beside a layer, which an export folds into the layer's weight.
#pragma once

#include "onnx/edit/layers.hpp"

namespace onnxgrad::onnx {

struct Adapter {
  std::string base, result;  // The layer's own result, and its sum with the branch.
  std::string down, up, scale;
  std::vector<std::string> made;  // By the branch's nodes.
  int64_t rank;
  double alpha;  // As the type of `scale` has rounded it.
  bool adapts_weight = false;
};

struct AdapterOptions {
  int64_t rank;
  double alpha;
  uint64_t seed;
};

/// Those that a saved file has, whose weights it marks as such.
std::vector<Adapter> find_adapters(const GraphProto& graph, Weights& weights);

/// Each starts out adding nothing. A layer that has one keeps it.
void add_adapters(ModelProto& model, Weights& weights, std::vector<Adapter>& adapters,
                  const std::vector<Layer>& layers, const AdapterOptions& options);

/// Takes one out again, with what it has learned.
void remove_adapter(ModelProto& model, Weights& weights, const Adapter& adapter);

/// A copy. A branch stays where the weight is quantized, computed, or used elsewhere too.
ModelProto merge_adapters(const ModelProto& model, const Weights& weights,
                          const std::vector<Adapter>& adapters, const ir::Evaluator& evaluator);

}  // namespace onnxgrad::onnx
