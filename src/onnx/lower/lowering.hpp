// Lowers an ONNX graph to primitives, for one set of input shapes. It walks the nodes that the
// requested outputs need and calls each operator's function from the registry. Weights become
// state, other stored tensors become constants, and control flow is unrolled.
#pragma once

#include "onnx/edit/stochastic_depth.hpp"
#include "onnx/edit/structure.hpp"
#include "onnx/lower/rebatching.hpp"
#include "onnx/lower/registry.hpp"
#include "onnx/parameters/weights.hpp"
#include "onnxgrad/conv_options.hpp"

namespace onnxgrad::onnx {

/// Whether BatchNormalization and Dropout train. AsWritten follows the file's own attributes.
enum class Mode : uint8_t { AsWritten, Training, Inference };

struct LoweringOptions {
  Mode mode = Mode::AsWritten;
  ir::Value random_key;  // An int64 scalar.
  /// In training, whether a node stays in inference mode, as a frozen batch norm does.
  std::function<bool(const NodeProto&)> is_frozen;
  ConvOptions conv{};
  /// Set under automatic loss scaling: the tensors whose gradients it tracks through a Proxy,
  /// besides those that the file marks with AutoLossScaleProxy.
  std::optional<std::vector<std::string>> proxies{};
  /// Called for each input, weight and non-constant node result, with the graph's origin naming it.
  std::function<void(ir::Value)> watch{};
  /// In training, an upper bound on batch norm's momentum, the fraction of a running statistic that
  /// a step keeps.
  double max_momentum = 1;
  /// In training, whether batch norms may depart from the file to keep their statistics sound: the
  /// momentum is limited, and a norm that sees one value for each channel uses its running
  /// statistics.
  bool adjusts_batch_norms = true;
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
  /// Before `lower`: gives a tensor that a node makes. That node is then lowered only for its type.
  void replace(const std::string& name, ir::Value given) { replaced_[name] = given; }
  /// The state value that holds a weight, in its storage type. For a tied weight, it is a view of
  /// the leader's.
  ir::Value state_of(const Weight& weight);
  /// The state of each running statistic that a node has updated, and its new value.
  std::vector<std::pair<ir::Value, ir::Value>> statistic_updates();

  /// Lowers a node that is not in the file, but in an operator's definition.
  ir::Values lower_inner(NodeProto& proto, const ir::Values& inputs);
  /// Lowers `result` again, with the `given` values substituted for the tensors of those names.
  ir::Value lower_again(const std::string& result, const NamedValues& given);
  /// Wraps `x` in a Proxy under automatic loss scaling, and otherwise returns it unchanged.
  ir::Value tracked(ir::Value x, const std::string& name) const;
  /// In training, the embedding row that gets no gradient and stays zero, like PyTorch's
  /// padding_idx.
  std::optional<int64_t> padding_row(const std::string& table) const;
  Mode mode() const { return options_.mode; }
  /// What a BatchNormalization uses in place of the momentum in the file.
  double momentum_for(double written) const;
  bool adjusts_batch_norms() const {
    return options_.mode == Mode::Training && options_.adjusts_batch_norms;
  }
  const ConvOptions& conv_options() const { return options_.conv; }

 private:
  friend class Node;
  struct Scope {
    std::unordered_map<std::string_view, ir::Value> values;
    std::unordered_map<std::string_view, const TensorProto*> initializers;
  };

  void enter(const GraphProto& graph);
  /// Binds the graph inputs. A sequence input has one entry for each element, all under its name.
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
  std::map<std::string, ir::Value> replaced_;
  std::map<std::string, ir::Value> statistics_;  // As updated so far.
  /// How many random tensors each node has drawn, by its first output's name.
  std::unordered_map<std::string, uint64_t> draws_;
  Replacements expected_masks_;  // In inference mode, replaces stochastic depth's masks.
  int definitions_entered_ = 0;
  std::optional<Rebatching> rebatching_;
};

}  // namespace onnxgrad::onnx
