// An optimizer's update of one weight, as graph code.
#pragma once

#include "graph/graph.hpp"
#include "onnxgrad/optimizer.hpp"
#include "options/schema.hpp"

namespace onnxgrad {

struct Update {
  ir::Value weight, gradient;  // The weight is its state, or the widening of that.
  ir::Value lr, step;          // float64 scalars. The first step is 1.
  Tensors& memory;             // What the optimizer keeps for this weight.
  DType memory_type;
  /// Uniform in [0, 1), for each element of a narrow state. Without it, those round to nearest.
  ir::Value noise;

  /// Each state of `memory` that the update reads, and its new value.
  mutable std::vector<std::pair<ir::Value, ir::Value>> changes{};

  /// Updates the optimizer state `name`, which starts as zeros, to next(old value), and returns the
  /// new value. `assign_update` makes the write.
  ir::Value remember(const std::string& name,
                     const std::function<ir::Value(ir::Value)>& next) const;
  /// Casts a float64 scalar to the weight's type.
  ir::Value narrowed(ir::Value scalar) const;
};

struct OptimizerKind : Kind {
  /// Returns the new weight.
  ir::Value (*rule)(const OptionValues& options, const Update& update);
  struct Traits {
    /// An element's update depends on other elements, so replicas cannot shard within a tensor.
    bool needs_whole_tensors = false;
    /// Weight decay does not pass through the optimizer's state.
    bool decouples_decay = false;
    /// Scaling the loss leaves its steps as they are, so `fit` may standardise a target.
    bool ignores_gradient_scale = false;
  } traits{};
  /// Refuses options that do not go together.
  void (*check)(const OptionValues& options) = nullptr;
};

const std::vector<OptimizerKind>& all_optimizers();
/// Looks up a kind, ignoring the case of `name`.
const OptimizerKind& optimizer_kind(std::string_view name);
/// Validates `optimizer`, fills in the defaults of its options, and converts each to its declared
/// type.
Optimizer completed(Optimizer optimizer);

/// Assigns the new weight and optimizer state. `optimizer` must be `completed`. An element whose
/// new weight or state would not be finite keeps all of its old values. The result has the weight's
/// shape, and is not finite at exactly those elements.
ir::Value assign_update(const Optimizer& optimizer, const Update& update);
ir::Value is_finite(ir::Value x);

/// Pageable zeros with the shape and strides of `dense`.
Tensor zeros_like(const Tensor& dense, DType dtype);

/// Clips by global norm: scales the gradients so that the norm of all their finite elements is at
/// most `limit`. Any may be absent. `finish` turns their sum of squares into that norm.
ir::Values clipped(ir::Graph& graph, ir::Values gradients, double limit,
                   const std::function<ir::Value(ir::Value)>& finish);

}  // namespace onnxgrad
