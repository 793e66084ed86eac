// The operator registry. It maps each ONNX operator to the function that lowers it to primitives,
// and to the roles of its inputs, from which parameters are found.
#pragma once

#include <atomic>
#include <limits>
#include <mutex>

#include "graph/graph.hpp"
#include "onnx/io/proto.hpp"
#include "onnxgrad/operators.hpp"

namespace onnxgrad::onnx {

class Node;

/// The opset of a node that a definition calls, if the file does not import that node's domain.
constexpr int64_t kAnyVersion = std::numeric_limits<int64_t>::max();
constexpr int kDeepestDefinition = 64;

/// What an operator does with one of its inputs.
enum class Role : char {
  Data = 'd',       // A gradient passes to it.
  Weight = 'w',     // As Data, and a constant at this input is a weight.
  Affine = 'a',     // A norm's scale or bias.
  Statistic = 'r',  // A running statistic.
  Setting = 's',    // No gradient passes.
  Moved = 'm',      // It is only moved or converted, so a weight stays a weight.
};

struct Operator {
  std::string roles;  // One Role letter for each input. The last repeats.
  std::function<ir::Values(Node&)> lower;
  Definition definition{};  // Its expansion into other operators for export, if any.
  /// Whether inputs may be FP8 or sub-byte types, and whether they may be sequences or empty
  /// optionals.
  bool takes_compact = false, takes_lists = false;
  std::vector<std::string> weight_attributes{};  // Lists of floats that are trained.
  bool is_built_in = true;

  Role role(size_t input) const {
    return static_cast<Role>(roles[std::min(input, roles.size() - 1)]);
  }
};

class Registry {
 public:
  /// Outside the standard domain, `name` is "domain.Name". `lower` returns one value or a list.
  template <class Lower>
  Operator& add(const std::string& name, const std::string& roles, Lower lower) {
    auto entry = std::make_shared<Operator>(
        Operator{roles, [lower](Node& node) { return ir::Values{lower(node)}; }});
    return *(operators_[name][1] = std::move(entry));
  }
  Operator& built_in(const std::string& name) { return *operators_.at(name).at(1); }
  /// For each name, whether a gradient passes to some input.
  std::map<std::string, bool> list() const;
  void add_custom(const std::string& name, int64_t version, Operator entry);

  /// The newest registered version that is not newer than the node's opset, or null.
  std::shared_ptr<const Operator> find(const NodeProto& node) const;
  /// Changes when an operator is registered.
  uint64_t revision() const { return revision_; }

 private:
  std::map<std::string, std::map<int64_t, std::shared_ptr<Operator>>, std::less<>> operators_;
  std::atomic<uint64_t> revision_ = 0;
  mutable std::mutex mutex_;
};

Registry& registry();

/// One line for each operator of the graph that is not in the registry, with a node that uses it.
std::vector<std::string> unsupported_operators(const GraphProto& graph);

// One for each file in ops/.
void add_activations(Registry& registry);
void add_arithmetic(Registry& registry);
void add_attention(Registry& registry);
void add_bits(Registry& registry);
void add_casts(Registry& registry);
void add_contrib(Registry& registry);
void add_control_flow(Registry& registry);
void add_convolutions(Registry& registry);
void add_detection(Registry& registry);
void add_einsum(Registry& registry);
void add_generators(Registry& registry);
void add_graphcore(Registry& registry);
void add_group_query_attention(Registry& registry);
void add_indexing(Registry& registry);
void add_linear_attention(Registry& registry);
void add_losses(Registry& registry);
void add_machine_learning(Registry& registry);
void add_normalizations(Registry& registry);
void add_pools(Registry& registry);
void add_quantization(Registry& registry);
void add_recurrent(Registry& registry);
void add_reductions(Registry& registry);
void add_resize(Registry& registry);
void add_sampling(Registry& registry);
void add_sequences(Registry& registry);
void add_shapes(Registry& registry);
void add_signals(Registry& registry);
void add_sorting(Registry& registry);
void add_training(Registry& registry);

}  // namespace onnxgrad::onnx
