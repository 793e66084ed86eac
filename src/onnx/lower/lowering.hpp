// Turning a file's nodes into primitives, for one set of input shapes.
#pragma once

#include "onnx/edit/stochastic_depth.hpp"
#include "onnx/edit/structure.hpp"
#include "onnx/lower/rebatching.hpp"
#include "onnx/lower/registry.hpp"
#include "onnx/parameters/weights.hpp"
#include "onnxgrad/conv_options.hpp"

namespace onnxgrad::onnx {

/// What BatchNormalization and Dropout do.
enum class Mode : uint8_t { AsWritten, Training, Inference };

struct LoweringOptions {
  Mode mode = Mode::AsWritten;
  ir::Value random_key;  // An int64 scalar.
  /// In training, whether a node is left as it is for inference.
  std::function<bool(const NodeProto&)> is_frozen;
  ConvOptions conv{};
  /// Under an automatic loss scale, the tensors that get a Proxy beside those in the file.
  std::optional<std::vector<std::string>> proxies{};
  /// Is shown each input and weight, and each node's results, with the graph's origin set to them.
  std::function<void(ir::Value)> watch{};
  /// In training, the most of its old value that a running statistic keeps in a step.
  double most_momentum = 1;
  /// In training, whether batch norms may differ from the file, to keep their statistics sound.
  bool mends_norms = true;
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
  /// The state that holds a weight, in the type that it is kept in, or a view of the one that it
  /// follows.
  ir::Value state_of(const Weight& weight);
  /// The state of each running statistic that a node has updated, and its new value.
  std::vector<std::pair<ir::Value, ir::Value>> statistic_updates();

  /// Lowers a node that is not in the file, but in an operator's definition.
  ir::Values lower_inner(NodeProto& proto, const ir::Values& inputs);
  /// `result`, as it would be if some tensors had other values.
  ir::Value lower_again(const std::string& result, const NamedValues& given);
  /// `x` behind a Proxy, if those mean anything.
  ir::Value tracked(ir::Value x, const std::string& name) const;
  /// In training, the row of that table that stays zero, as PyTorch's padding_idx does.
  std::optional<int64_t> padding_row(const std::string& table) const;
  Mode mode() const { return options_.mode; }
  /// What a BatchNormalization uses in place of the momentum in the file.
  double momentum_for(double written) const;
  bool mends_norms() const { return options_.mode == Mode::Training && options_.mends_norms; }
  const ConvOptions& conv_options() const { return options_.conv; }

 private:
  friend class Node;
  struct Scope {
    std::unordered_map<std::string_view, ir::Value> values;
    std::unordered_map<std::string_view, const TensorProto*> initializers;
  };

  void enter(const GraphProto& graph);
  /// The elements of a sequence all come under its name.
  void bind(const NamedValues& inputs);
  void lower_nodes(const GraphProto& graph, Names wanted);
  void lower_node(const NodeProto& proto);
  ir::Values apply(const NodeProto& proto, const ir::Values& inputs);
  ir::Value find(const std::string& name);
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
  std::unordered_map<std::string, uint64_t> draws_;
  Replacements expected_masks_;  // For inference.
  int definitions_entered_ = 0;
  std::optional<Rebatching> rebatching_;
};

}  // namespace onnxgrad::onnx
