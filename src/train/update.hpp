// An optimizer's update of one weight, as graph code.
#pragma once

#include "graph/graph.hpp"
#include "onnxgrad/optimizers.hpp"

namespace onnxgrad {

struct Update {
  ir::Value weight, gradient;
  ir::Value lr, step;  // float64 scalars. The first step is 1.
  Tensors& memory;     // What the optimizer keeps for this weight.

  /// Replaces a tensor of `memory`, which starts as zeros, and returns its new value.
  ir::Value remember(const std::string& name,
                     const std::function<ir::Value(ir::Value)>& next) const;
  /// A float64 scalar in the weight's type.
  ir::Value narrowed(ir::Value scalar) const;
};

/// The new weight.
ir::Value updated_weight(const Optimizer& optimizer, const Update& update);

/// As `set_option` names them.
std::map<std::string, double> options_of(const Optimizer& optimizer);

/// With the same strides.
Tensor zeros_like(const Tensor& dense);

/// Scaled so that the norm of them all is at most `limit`. Any may be absent. `finish` makes
/// that norm of the sum of their squares.
ir::Values clipped(ir::Graph& graph, ir::Values gradients, double limit,
                   const std::function<ir::Value(ir::Value)>& finish);

}  // namespace onnxgrad
