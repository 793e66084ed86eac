// An optimizer's update of one weight, as graph code.
#pragma once

#include "graph/graph.hpp"
#include "onnxgrad/optimizers.hpp"

namespace onnxgrad {

struct Update {
  ir::Value weight, gradient;
  ir::Value lr, step;  // float64 scalars. The first step is 1.
  Tensors& memory;     // What the optimizer keeps for this weight.

  /// Each state of `memory` that the update reads, and its new value.
  mutable std::vector<std::pair<ir::Value, ir::Value>> changes{};

  /// Gives a tensor of `memory`, which starts as zeros, a new value, and returns that.
  ir::Value remember(const std::string& name,
                     const std::function<ir::Value(ir::Value)>& next) const;
  /// A float64 scalar in the weight's type.
  ir::Value narrowed(ir::Value scalar) const;
};

/// Assigns the new weight and optimizer state. An element of which anything would not be finite
/// keeps all of its old values. The result has the weight's shape, and is not finite for just
/// those.
ir::Value assign_update(const Optimizer& optimizer, const Update& update);
/// Whether an element's update depends on other elements.
bool needs_whole_tensors(const Optimizer& optimizer);
ir::Value is_finite(ir::Value x);

/// As `set_option` names them.
std::map<std::string, double> options_of(const Optimizer& optimizer);

/// With the same strides.
Tensor zeros_like(const Tensor& dense);

/// Scaled so that the norm of all their finite elements is at most `limit`. Any may be absent.
/// `finish` makes that norm of the sum of their squares.
ir::Values clipped(ir::Graph& graph, ir::Values gradients, double limit,
                   const std::function<ir::Value(ir::Value)>& finish);

}  // namespace onnxgrad
