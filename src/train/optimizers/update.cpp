// What surrounds every optimizer's rule: its state, the guard against NaN, and clipping.
#include "train/optimizers/update.hpp"

#include "core/paging.hpp"
#include "graph/builders.hpp"

namespace onnxgrad {

using ir::Graph;
using ir::Value;
using ir::Values;

Value Update::remember(const std::string& name, const std::function<Value(Value)>& next) const {
  Tensor& kept = memory[name];
  if (!kept.defined())
    kept = zeros_like(unwidened(weight).node().get<ir::Stored>().tensor, memory_type);
  const Value state = widen(weight.graph().state(kept));
  return changes.emplace_back(state, next(state)).second;
}

Value Update::narrowed(Value scalar) const { return cast(scalar, weight.dtype()); }

Value is_finite(Value x) { return abs(x) < INFINITY; }

Value assign_update(const Optimizer& optimizer, const Update& update) {
  // One bad element must not reach the others through a norm or a matmul.
  const OptimizerKind& kind = optimizer_kind(optimizer.name);
  const bool is_whole = kind.traits.needs_whole_tensors;
  Update own = update;
  if (is_whole) own.gradient = select(is_finite(update.gradient), update.gradient, 0);
  const Value weight = kind.rule(optimizer.options, own);
  // NaN and infinity survive a sum, so one test of `probe` covers an element's weight and state. If
  // the new weight depends on a whole-tensor norm, the gradient stands in for it, so that the
  // writes of the state need not wait for that reduction.
  Value probe = is_whole ? update.gradient : weight;
  for (const auto& [state, value] : own.changes) probe = probe + value;
  const auto assign_if_finite = [&](Value old, Value value) {
    const Value state = unwidened(old), kept = select(is_finite(probe), value, old);
    old.graph().assign(state, is_narrow(state.dtype()) && update.noise
                                  ? round_stochastically(kept, update.noise)
                                  : cast(kept, state.dtype()));
  };
  for (const auto& [old, value] : own.changes) assign_if_finite(old, value);
  if (is_whole) probe = select(is_finite(probe), weight, NAN);
  assign_if_finite(update.weight, weight);
  return probe;
}

Tensor zeros_like(const Tensor& dense, DType dtype) {
  return Pageable::zeros(dtype, dense.shape(), dense.strides());
}

Values clipped(Graph& graph, Values gradients, double limit,
               const std::function<Value(Value)>& finish) {
  Value squares = scalar(graph, DType::Float64, 0);
  for (const Value gradient : gradients) {
    // In float32, the squares of a gradient that most needs clipping would overflow.
    if (gradient)
      squares =
          squares + sum_all(square(cast(select(is_finite(gradient), gradient, 0), DType::Float64)));
  }
  const Value factor = minimum(limit / (finish(squares) + 1e-6), 1);
  for (Value& gradient : gradients) {
    if (gradient) gradient = gradient * cast(factor, gradient.dtype());
  }
  return gradients;
}

}  // namespace onnxgrad
