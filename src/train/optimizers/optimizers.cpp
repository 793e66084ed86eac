// Each optimizer is plain arithmetic, which fusion turns into one pass over memory.
#include <cmath>

#include "graph/builders.hpp"
#include "train/optimizers/update.hpp"

namespace onnxgrad {
namespace {

using namespace ir;

Value descent_gradient(const Update& update, bool maximize, double decay) {
  const Value gradient = maximize ? -update.gradient : update.gradient;
  return decay == 0 ? gradient : gradient + decay * update.weight;
}

Value apply(const SGD& options, const Update& update) {
  Value gradient = descent_gradient(update, options.maximize, options.weight_decay);
  if (options.momentum != 0) {
    // The first step is not dampened.
    const Value kept = 1 - options.dampening * cast(update.step > 1, DType::Float64);
    const Value added = options.dampening == 0 ? gradient : update.narrowed(kept) * gradient;
    const Value velocity =
        update.remember("momentum", [&](Value old) { return options.momentum * old + added; });
    gradient = options.nesterov ? gradient + options.momentum * velocity : velocity;
  }
  return update.weight - update.narrowed(update.lr) * gradient;
}

Value running_mean(const Update& update, const std::string& name, double kept, Value added) {
  return update.remember(name, [&](Value old) { return kept * old + (1 - kept) * added; });
}

/// What the running mean of ones has reached.
Value correction(const Update& update, double beta) {
  return 1 - pow(scalar(update.step.graph(), DType::Float64, beta), update.step);
}

Value decayed(const Update& update, double decay) {
  return decay == 0 ? update.weight : update.weight * update.narrowed(1 - update.lr * decay);
}

Value norm_of(Value x) { return sqrt(sum_all(square(x))); }

/// Adam and AdamW.
template <class Options>
Value apply(const Options& options, const Update& update) {
  constexpr bool kDecoupled = std::is_same_v<Options, AdamW>;
  const double beta1 = options.betas.first;
  const double beta2 = options.betas.second;
  const Value gradient =
      descent_gradient(update, options.maximize, kDecoupled ? 0 : options.weight_decay);
  const Value m = running_mean(update, "m", beta1, gradient);
  Value v = update.remember(
      "v", [&](Value old) { return beta2 * old + (1 - beta2) * gradient * gradient; });
  if (options.amsgrad) v = update.remember("largest_v", [&](Value old) { return maximum(old, v); });

  // Both corrections for the bias of the averages are moved onto scalars.
  const Value root = sqrt(correction(update, beta2));
  const Value change = update.narrowed(update.lr * root / correction(update, beta1)) * m /
                       (sqrt(v) + update.narrowed(options.eps * root));
  return decayed(update, kDecoupled ? options.weight_decay : 0) - change;
}

Value apply(const RMSprop& options, const Update& update) {
  const Value gradient = descent_gradient(update, options.maximize, options.weight_decay);
  Value v = running_mean(update, "v", options.alpha, square(gradient));
  if (options.centered) v = v - square(running_mean(update, "m", options.alpha, gradient));
  // Rounding can make a centered variance negative.
  Value change = gradient / (sqrt(options.centered ? relu(v) : v) + options.eps);
  if (options.momentum != 0)
    change =
        update.remember("momentum", [&](Value old) { return options.momentum * old + change; });
  return update.weight - update.narrowed(update.lr) * change;
}

Value apply(const Adagrad& options, const Update& update) {
  const Value gradient = descent_gradient(update, options.maximize, options.weight_decay);
  const Value total = update.remember("sum", [&](Value old) { return old + square(gradient); });
  const Value lr = update.narrowed(update.lr / (1 + (update.step - 1) * options.lr_decay));
  return update.weight -
         lr * gradient / (sqrt(total + options.initial_accumulator_value) + options.eps);
}

Value apply(const Adadelta& options, const Update& update) {
  const Value gradient = descent_gradient(update, options.maximize, options.weight_decay);
  const Value v = running_mean(update, "v", options.rho, square(gradient));
  Value change;
  update.remember("changes", [&](Value old) {
    change = sqrt(old + options.eps) / sqrt(v + options.eps) * gradient;
    return options.rho * old + (1 - options.rho) * square(change);
  });
  return update.weight - update.narrowed(update.lr) * change;
}

Value apply(const LAMB& options, const Update& update) {
  const auto unbiased = [&](const std::string& name, double beta, Value added) {
    return running_mean(update, name, beta, added) * update.narrowed(1 / correction(update, beta));
  };
  const Value m = unbiased("m", options.betas.first, update.gradient);
  const Value v = unbiased("v", options.betas.second, square(update.gradient));
  const Value direction = m / (sqrt(v) + options.eps) + options.weight_decay * update.weight;
  const Value size = norm_of(update.weight), length = norm_of(direction);
  const Value trust = select(logical_and(size > 0, length > 0), size / length, 1);
  return update.weight - update.narrowed(update.lr) * trust * direction;
}

/// Newton and Schulz's iteration, rounded to bfloat16 where PyTorch rounds.
Value orthogonalized(const Muon& options, Value x) {
  if (x.size(0) > x.size(1)) return transpose_matrix(orthogonalized(options, transpose_matrix(x)));
  const auto narrow = [](Value y) { return cast(y, DType::BFloat16); };
  const auto product = [](Value left, Value right) { return matmul(left, right, DType::Float32); };
  const auto [a, b, c] = options.ns_coefficients;
  x = narrow(x);
  x = narrow(widen(x) / maximum(widen(narrow(norm_of(widen(x)))), options.eps));
  for (int64_t round = 0; round < options.ns_steps; ++round) {
    const Value gram = narrow(product(x, transpose_matrix(x)));
    x = narrow(a * widen(x) + product(narrow(b * widen(gram) + c * product(gram, gram)), x));
  }
  return x;
}

Value apply(const Muon& options, const Update& update) {
  const Shape& shape = update.weight.shape();
  if (std::ranges::count(shape, 1) + 1 >= std::ssize(shape) && shape.size() != 2)
    return apply(AdamW{.weight_decay = options.weight_decay}, update);
  const double kept = options.momentum;
  Value direction = running_mean(update, "momentum", kept, update.gradient);
  if (options.nesterov) direction = kept * direction + (1 - kept) * update.gradient;
  const Value matrix = reshape(direction, {shape[0], direction.size() / shape[0]});
  const auto rows = static_cast<double>(matrix.size(0)),
             columns = static_cast<double>(matrix.size(1));
  const double boost = options.adjust_lr_fn == "match_rms_adamw"
                           ? 0.2 * std::sqrt(std::max(rows, columns))
                           : std::sqrt(std::max(1.0, rows / columns));
  const Value change = cast(reshape(orthogonalized(options, matrix), shape), update.weight.dtype());
  return decayed(update, options.weight_decay) - update.narrowed(update.lr * boost) * change;
}

}  // namespace

Value Update::remember(const std::string& name, const std::function<Value(Value)>& next) const {
  Tensor& kept = memory[name];
  if (!kept.defined()) kept = zeros_like(weight.node().get<ir::Stored>().tensor);
  const Value state = weight.graph().state(kept);
  return changes.emplace_back(state, next(state)).second;
}

Value Update::narrowed(Value scalar) const { return cast(scalar, weight.dtype()); }

Value is_finite(Value x) { return abs(x) < INFINITY; }

bool needs_whole_tensors(const Optimizer& optimizer) {
  return std::holds_alternative<LAMB>(optimizer) || std::holds_alternative<Muon>(optimizer);
}

Value assign_update(const Optimizer& optimizer, const Update& update) {
  // One bad element must not reach the others through a norm or a product.
  const bool is_whole = needs_whole_tensors(optimizer);
  Update own = update;
  if (is_whole) own.gradient = select(is_finite(update.gradient), update.gradient, 0);
  const Value weight =
      std::visit([&](const auto& options) { return apply(options, own); }, optimizer);
  // NaN and infinity survive a sum, so one comparison serves all of an element's results. Where the
  // weight waits for a norm, the state does not wait for the weight.
  Value probe = is_whole ? update.gradient : weight;
  for (const auto& [state, value] : own.changes) probe = probe + value;
  Graph& graph = weight.graph();
  for (const auto& [state, value] : own.changes)
    graph.assign(state, select(is_finite(probe), value, state));
  if (is_whole) probe = select(is_finite(probe), weight, NAN);
  graph.assign(update.weight, select(is_finite(probe), weight, update.weight));
  return probe;
}

Tensor zeros_like(const Tensor& dense) {
  return Tensor::zeros(dense.dtype(), dense.shape()).view(dense.shape(), dense.strides());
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
