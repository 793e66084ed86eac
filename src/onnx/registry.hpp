// The operators that can be lowered.
#pragma once

#include "graph/graph.hpp"
#include "onnx/proto.hpp"

namespace onnxgrad::onnx {

class Node;

/// What an operator does with one of its inputs.
enum class Role : char {
  Data = 'd',       // A gradient passes to it.
  Weight = 'w',     // The same, and a constant here is a weight.
  Affine = 'a',     // A norm's scale or bias.
  Statistic = 'r',  // A running statistic.
  Setting = 's',    // No gradient passes.
  Moved = 'm',      // It is only moved or converted, so a weight stays a weight.
};

struct Operator {
  std::string roles;  // One letter for each input. The last repeats.
  std::function<ir::Values(Node&)> lower;

  Role role(size_t input) const {
    return static_cast<Role>(roles[std::min(input, roles.size() - 1)]);
  }
};

class Registry {
 public:
  /// `lower` returns one value or a list of them.
  template <class Lower>
  void add(const std::string& name, const std::string& roles, Lower lower) {
    operators_[name] = {roles, [lower](Node& node) { return ir::Values{lower(node)}; }};
  }
  const Operator* find(const NodeProto& node) const;
  std::vector<std::string> names() const;

 private:
  std::map<std::string, Operator, std::less<>> operators_;
};

const Registry& registry();

/// One line for each operator of the graph that is not in the registry, with a node that uses it.
std::vector<std::string> unsupported_operators(const GraphProto& graph);

// One for each file in ops/.
void add_activations(Registry& registry);
void add_arithmetic(Registry& registry);
void add_control_flow(Registry& registry);
void add_convolutions(Registry& registry);
void add_generators(Registry& registry);
void add_indexing(Registry& registry);
void add_losses(Registry& registry);
void add_normalizations(Registry& registry);
void add_pools(Registry& registry);
void add_recurrent(Registry& registry);
void add_reductions(Registry& registry);
void add_shapes(Registry& registry);

}  // namespace onnxgrad::onnx
