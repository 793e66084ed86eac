// Each optimizer is plain arithmetic, which fusion turns into one pass over memory.
#include <cmath>

#include "core/fail.hpp"
#include "graph/builders.hpp"
#include "train/update.hpp"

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

template <class Options>
Value apply(const Options& options, const Update& update) {
  constexpr bool kDecoupled = std::is_same_v<Options, AdamW>;
  const double beta1 = options.betas.first;
  const double beta2 = options.betas.second;
  const Value gradient =
      descent_gradient(update, options.maximize, kDecoupled ? 0 : options.weight_decay);
  const Value m =
      update.remember("m", [&](Value old) { return beta1 * old + (1 - beta1) * gradient; });
  Value v = update.remember(
      "v", [&](Value old) { return beta2 * old + (1 - beta2) * gradient * gradient; });
  if (options.amsgrad) v = update.remember("largest_v", [&](Value old) { return maximum(old, v); });

  // Both corrections for the bias of the averages are moved onto scalars.
  const auto correction = [&](double beta) {
    return 1 - pow(scalar(m.graph(), DType::Float64, beta), update.step);
  };
  const Value root = sqrt(correction(beta2));
  const Value change = update.narrowed(update.lr * root / correction(beta1)) * m /
                       (sqrt(v) + update.narrowed(options.eps * root));
  if (!kDecoupled || options.weight_decay == 0) return update.weight - change;
  return update.weight * update.narrowed(1 - update.lr * options.weight_decay) - change;
}

void require(const char* name, double value, double below = INFINITY) {
  if (value >= 0 && value < below) return;
  if (std::isinf(below)) fail("{} must be finite and not negative, but is {}", name, value);
  fail("{} must be at least 0 and below {}, but is {}", name, below, value);
}

}  // namespace

Value Update::remember(const std::string& name, const std::function<Value(Value)>& next) const {
  Tensor& kept = memory[name];
  if (!kept.defined()) {
    kept = Tensor::zeros(weight.dtype(), weight.shape())
               .view(weight.shape(), weight.node().get<ir::Data>().tensor.strides());
  }
  const Value state = weight.graph().state(kept);
  const Value value = next(state);
  weight.graph().assign(state, value);
  return value;
}

Value Update::narrowed(Value scalar) const { return cast(scalar, weight.dtype()); }

Value updated_weight(const Optimizer& optimizer, const Update& update) {
  return std::visit([&](const auto& options) { return apply(options, update); }, optimizer);
}

Optimizer optimizer_named(std::string_view name) {
  std::string lower(name);
  for (char& letter : lower)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  if (lower == "adamw") return AdamW{};
  if (lower == "adam") return Adam{};
  if (lower == "sgd") return SGD{};
  fail("there is no optimizer \"{}\": the choices are \"adamw\", \"adam\", \"sgd\"", name);
}

void validate(const Optimizer& optimizer) {
  std::visit(
      []<class Options>(const Options& options) {
        require("lr", options.lr);
        require("weight_decay", options.weight_decay);
        if constexpr (std::is_same_v<Options, SGD>) {
          require("momentum", options.momentum);
          require("dampening", options.dampening);
          if (options.nesterov && (options.momentum == 0 || options.dampening != 0)) {
            fail("nesterov needs a momentum, and no dampening");
          }
        } else {
          require("betas[0]", options.betas.first, 1);
          require("betas[1]", options.betas.second, 1);
          require("eps", options.eps);
        }
      },
      optimizer);
}

}  // namespace onnxgrad
