// The interface between the backward walk and each primitive's vector-Jacobian product.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// What the rule for one node is given. `active` marks the values that need a gradient, and
/// `receive(value, gradient)` adds a term to a value's gradient.
struct Backward {
  Value result;      // The node's first result.
  Values gradients;  // For each result. Some may be absent.
  const std::vector<bool>& active;
  std::function<void(Value, Value)> receive;

  Value operand(int index) const { return result.operand(index); }
  bool wants(int index) const { return active[operand(index).id()]; }
  /// Calls `build` only if that operand needs a gradient.
  template <class Build>
  void give(int index, Build&& build) const {
    if (!wants(index)) return;
    if (const Value gradient = build()) receive(operand(index), gradient);
  }
};

void apply_gradient_rule(const Backward& backward);

}  // namespace onnxgrad::ir
