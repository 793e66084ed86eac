// Turning a file's nodes into primitives, for one set of input shapes.
#pragma once

#include "onnx/rebatching.hpp"
#include "onnx/registry.hpp"
#include "onnx/structure.hpp"
#include "onnx/weights.hpp"

namespace onnxgrad::onnx {

/// What BatchNormalization and Dropout do.
enum class Mode : uint8_t { AsWritten, Training, Inference };

struct LoweringOptions {
  Mode mode = Mode::AsWritten;
  ir::Value random_key;  // An int64 scalar.
  /// In training, whether a node is left as it is for inference.
  std::function<bool(const NodeProto&)> is_frozen;
};

using NamedValues = std::vector<std::pair<std::string, ir::Value>>;

class Lowering {
 public:
  Lowering(const ModelProto& model, const Weights& weights, ir::Graph& graph,
           LoweringOptions options);

  /// Lowers what `outputs` depend on. An input may also replace an initializer. `samples` are the
  /// inputs' elements, which a file with a fixed batch size needs.
  void lower(const NamedValues& inputs, std::span<const Tensor> samples,
             const std::vector<std::string>& outputs);
  ir::Value value(const std::string& name);
  /// The state that holds a weight, in the type that it is kept in.
  ir::Value state_of(const Weight& weight);
  /// Writes the running statistics that nodes have updated.
  void assign_statistics();

 private:
  friend class Node;
  struct Scope {
    std::unordered_map<std::string_view, ir::Value> values;
    std::unordered_map<std::string_view, const TensorProto*> initializers;
  };

  void enter(const GraphProto& graph);
  void lower_nodes(const GraphProto& graph, Names wanted);
  void lower_node(const NodeProto& proto);
  ir::Values lower_subgraph(const GraphProto& graph, const ir::Values& arguments);
  ir::Value value_of(const TensorProto& tensor);
  void plan_rebatching(const NamedValues& inputs, std::span<const Tensor> samples,
                       const std::vector<std::string>& outputs);

  const ModelProto& model_;
  const Weights& weights_;
  ir::Graph& graph_;
  LoweringOptions options_;
  std::vector<Scope> scopes_;
  std::unordered_map<const TensorProto*, ir::Value> states_;
  std::map<std::string, ir::Value> statistics_;  // As updated so far.
  std::unordered_map<const NodeProto*, uint64_t> draws_;
  std::optional<Rebatching> rebatching_;
};

}  // namespace onnxgrad::onnx
