// Every optimizer: its update rule, and at the end its entry with its options. To add one, write
// the function and the entry here, and run `make generated`. The command line, C, C++ and Python
// then all have it.
//
// A rule is plain arithmetic on one weight's graph values, which fusion turns into one pass over
// memory.
#include "core/fail.hpp"
#include "graph/builders.hpp"
#include "train/optimizers/update.hpp"

namespace onnxgrad {
namespace {

using namespace ir;

Value descent_gradient(const Update& update, bool maximize, double decay) {
  const Value gradient = maximize ? -update.gradient : update.gradient;
  return decay == 0 ? gradient : gradient + decay * update.weight;
}

Value sgd(const OptionValues& options, const Update& update) {
  Value gradient =
      descent_gradient(update, options.flag("maximize"), options.number("weight_decay"));
  if (options.number("momentum") != 0) {
    // The first step is not dampened.
    const Value kept = 1 - options.number("dampening") * cast(update.step > 1, DType::Float64);
    const Value added =
        options.number("dampening") == 0 ? gradient : update.narrowed(kept) * gradient;
    const Value velocity = update.remember(
        "momentum", [&](Value old) { return options.number("momentum") * old + added; });
    gradient =
        options.flag("nesterov") ? gradient + options.number("momentum") * velocity : velocity;
  }
  return update.weight - update.narrowed(update.lr) * gradient;
}

Value running_mean(const Update& update, const std::string& name, double kept, Value added) {
  return update.remember(name, [&](Value old) { return kept * old + (1 - kept) * added; });
}

/// Adam's bias correction, 1 - beta^step: what a running mean of ones has reached from 0.
Value correction(const Update& update, double beta) {
  return 1 - pow(scalar(update.step.graph(), DType::Float64, beta), update.step);
}

Value decayed(const Update& update, double decay) {
  return decay == 0 ? update.weight : update.weight * update.narrowed(1 - update.lr * decay);
}

Value norm_of(Value x) { return sqrt(sum_all(square(x))); }

/// With `kDecoupled`, it is AdamW: the decay shrinks the weight, and does not join the gradient.
template <bool kDecoupled>
Value adam(const OptionValues& options, const Update& update) {
  const double beta1 = options.numbers("betas")[0];
  const double beta2 = options.numbers("betas")[1];
  const Value gradient = descent_gradient(update, options.flag("maximize"),
                                          kDecoupled ? 0 : options.number("weight_decay"));
  const Value m = running_mean(update, "m", beta1, gradient);
  Value v = update.remember(
      "v", [&](Value old) { return beta2 * old + (1 - beta2) * gradient * gradient; });
  if (options.flag("amsgrad"))
    v = update.remember("largest_v", [&](Value old) { return maximum(old, v); });

  // Both bias corrections are folded into scalars, so they cost nothing for each element.
  const Value root = sqrt(correction(update, beta2));
  const Value change = update.narrowed(update.lr * root / correction(update, beta1)) * m /
                       (sqrt(v) + update.narrowed(options.number("eps") * root));
  return decayed(update, kDecoupled ? options.number("weight_decay") : 0) - change;
}

Value rmsprop(const OptionValues& options, const Update& update) {
  const Value gradient =
      descent_gradient(update, options.flag("maximize"), options.number("weight_decay"));
  Value v = running_mean(update, "v", options.number("alpha"), square(gradient));
  if (options.flag("centered"))
    v = v - square(running_mean(update, "m", options.number("alpha"), gradient));
  // Rounding can make a centered variance negative.
  Value change = gradient / (sqrt(options.flag("centered") ? relu(v) : v) + options.number("eps"));
  if (options.number("momentum") != 0)
    change = update.remember("momentum",
                             [&](Value old) { return options.number("momentum") * old + change; });
  return update.weight - update.narrowed(update.lr) * change;
}

Value adagrad(const OptionValues& options, const Update& update) {
  const Value gradient =
      descent_gradient(update, options.flag("maximize"), options.number("weight_decay"));
  const Value total = update.remember("sum", [&](Value old) { return old + square(gradient); });
  const Value lr =
      update.narrowed(update.lr / (1 + (update.step - 1) * options.number("lr_decay")));
  return update.weight -
         lr * gradient /
             (sqrt(total + options.number("initial_accumulator_value")) + options.number("eps"));
}

Value adadelta(const OptionValues& options, const Update& update) {
  const Value gradient =
      descent_gradient(update, options.flag("maximize"), options.number("weight_decay"));
  const Value v = running_mean(update, "v", options.number("rho"), square(gradient));
  Value change;
  update.remember("changes", [&](Value old) {
    change = sqrt(old + options.number("eps")) / sqrt(v + options.number("eps")) * gradient;
    return options.number("rho") * old + (1 - options.number("rho")) * square(change);
  });
  return update.weight - update.narrowed(update.lr) * change;
}

/// LAMB (You et al., "Large Batch Optimization for Deep Learning", 2020): AdamW's direction, scaled
/// by the trust ratio |weight| / |direction|.
Value lamb(const OptionValues& options, const Update& update) {
  const auto unbiased = [&](const std::string& name, double beta, Value added) {
    return running_mean(update, name, beta, added) * update.narrowed(1 / correction(update, beta));
  };
  const Value m = unbiased("m", options.numbers("betas")[0], update.gradient);
  const Value v = unbiased("v", options.numbers("betas")[1], square(update.gradient));
  const Value direction =
      m / (sqrt(v) + options.number("eps")) + options.number("weight_decay") * update.weight;
  const Value size = norm_of(update.weight), length = norm_of(direction);
  const Value trust = select(logical_and(size > 0, length > 0), size / length, 1);
  return update.weight - update.narrowed(update.lr) * trust * direction;
}

/// The nearest orthogonal matrix, by Newton-Schulz iteration. It is rounded to bfloat16 where
/// PyTorch rounds.
Value orthogonalized(const OptionValues& options, Value x) {
  if (x.size(0) > x.size(1)) return transpose_matrix(orthogonalized(options, transpose_matrix(x)));
  const auto narrow = [](Value y) { return cast(y, DType::BFloat16); };
  const auto product = [](Value left, Value right) { return matmul(left, right, DType::Float32); };
  const std::vector<double>& coefficients = options.numbers("ns_coefficients");
  const double a = coefficients[0], b = coefficients[1], c = coefficients[2];
  x = narrow(x);
  x = narrow(widen(x) / maximum(widen(narrow(norm_of(widen(x)))), options.number("eps")));
  for (int64_t round = 0; round < options.integer("ns_steps"); ++round) {
    const Value gram = narrow(product(x, transpose_matrix(x)));
    x = narrow(a * widen(x) + product(narrow(b * widen(gram) + c * product(gram, gram)), x));
  }
  return x;
}

/// Muon: momentum, orthogonalized as a matrix [first axis, rest]. Vectors get AdamW.
Value muon(const OptionValues& options, const Update& update) {
  const Shape& shape = update.weight.shape();
  if (std::ranges::count(shape, 1) + 1 >= std::ssize(shape) && shape.size() != 2)
    return adam<true>(
        optimizer_kind("adamw").completed({{"weight_decay", options.at("weight_decay")}}), update);
  const double kept = options.number("momentum");
  Value direction = running_mean(update, "momentum", kept, update.gradient);
  if (options.flag("nesterov")) direction = kept * direction + (1 - kept) * update.gradient;
  const Value matrix = reshape(direction, {shape[0], direction.size() / shape[0]});
  const auto rows = static_cast<double>(matrix.size(0)),
             columns = static_cast<double>(matrix.size(1));
  const double boost = options.text("adjust_lr_fn") == "match_rms_adamw"
                           ? 0.2 * std::sqrt(std::max(rows, columns))
                           : std::sqrt(std::max(1.0, rows / columns));
  const Value change = cast(reshape(orthogonalized(options, matrix), shape), update.weight.dtype());
  return decayed(update, options.number("weight_decay")) -
         update.narrowed(update.lr * boost) * change;
}

/// Chen et al., "Symbolic Discovery of Optimization Algorithms" (2023). Each element moves by the
/// learning rate, in the direction of an interpolation between its momentum and its gradient.
Value lion(const OptionValues& options, const Update& update) {
  const double beta1 = options.numbers("betas")[0], beta2 = options.numbers("betas")[1];
  Value direction;
  update.remember("m", [&](Value old) {
    direction = sign(beta1 * old + (1 - beta1) * update.gradient);
    return beta2 * old + (1 - beta2) * update.gradient;
  });
  return decayed(update, options.number("weight_decay")) - update.narrowed(update.lr) * direction;
}

// Options that several optimizers have. Only the first three have flags of their own.

Option lr(double initial) {
  return {"lr",
          Option::Number,
          initial,
          "The learning rate, or the peak of its schedule.",
          {.least = 0, .is_positional = true}};
}
Option weight_decay(double initial) {
  return {"weight_decay",
          Option::Number,
          initial,
          "The strength of the pull towards zero.",
          {.least = 0}};
}
Option momentum(double initial) {
  return {
      "momentum", Option::Number, initial, "How much of the last direction is kept.", {.least = 0}};
}
Option number(const char* name, double initial, const char* help, double most = HUGE_VAL) {
  return {name, Option::Number, initial, help, {.least = 0, .most = most, .key = "-"}};
}
Option flag(const char* name, bool initial, const char* help) {
  return {name, Option::Flag, initial, help, {.key = "-"}};
}
Option betas(double first, double second) {
  return {"betas",
          Option::Numbers,
          std::vector{first, second},
          "How much of each of its two running means is kept.",
          {.least = 0, .below = 1, .key = "-"},
          {"beta1", "beta2"}};
}
Option eps(double initial) { return number("eps", initial, "Keeps a divisor away from zero."); }
Option maximize() { return flag("maximize", false, "Raise the loss, and not lower it."); }
Option nesterov(bool initial) {
  return flag("nesterov", initial, "Use Nesterov's look-ahead momentum.");
}
Option amsgrad() { return flag("amsgrad", false, "Divide by the largest second moment so far."); }

}  // namespace

const std::vector<OptimizerKind>& all_optimizers() {
  static const std::vector<OptimizerKind> kinds{
      {{"adamw",
        "AdamW",
        "Adam with decoupled weight decay, as in PyTorch.",
        {lr(1e-3), betas(0.9, 0.999), eps(1e-8), weight_decay(1e-2), amsgrad(), maximize()}},
       adam<true>,
       {.decouples_decay = true, .ignores_gradient_scale = true}},
      {{"adam",
        "Adam",
        "Adam, as in PyTorch.",
        {lr(1e-3), betas(0.9, 0.999), eps(1e-8), weight_decay(0), amsgrad(), maximize()}},
       adam<false>,
       {.ignores_gradient_scale = true}},
      {{"sgd",
        "SGD",
        "Stochastic gradient descent, as in PyTorch.",
        {lr(1e-3), momentum(0),
         number("dampening", 0, "How much of each gradient is left out of the momentum."),
         weight_decay(0), nesterov(false), maximize()}},
       sgd,
       {},
       [](const OptionValues& options) {
         if (options.flag("nesterov") &&
             (options.number("momentum") == 0 || options.number("dampening") != 0))
           fail("nesterov needs a momentum, and no dampening");
       }},
      {{"rmsprop",
        "RMSprop",
        "RMSprop, as in PyTorch.",
        {lr(1e-2), number("alpha", 0.99, "How much of the running mean of squares is kept.", 1),
         eps(1e-8), weight_decay(0), momentum(0),
         flag("centered", false, "Divide by the deviation, and not by the root mean square."),
         maximize()}},
       rmsprop},
      {{"adagrad",
        "Adagrad",
        "Adagrad, as in PyTorch.",
        {lr(1e-2), number("lr_decay", 0, "The rate is divided by 1 + lr_decay * updates."),
         weight_decay(0),
         number("initial_accumulator_value", 0, "Where the sum of squares starts."), eps(1e-10),
         maximize()}},
       adagrad},
      {{"adadelta",
        "Adadelta",
        "Adadelta, as in PyTorch.",
        {lr(1), number("rho", 0.9, "How much of its running means of squares is kept.", 1),
         eps(1e-6), weight_decay(0), maximize()}},
       adadelta},
      {{"lamb",
        "LAMB",
        "As in its paper: AdamW's direction, scaled for each tensor to the size of the weight.",
        {lr(1e-3), betas(0.9, 0.999), eps(1e-6), weight_decay(1e-2)}},
       lamb,
       {.needs_whole_tensors = true, .decouples_decay = true}},
      {{"muon",
        "Muon",
        "Muon, as in PyTorch. A conv weight counts as a matrix of its first axis by the rest, and "
        "a vector gets AdamW.",
        {lr(1e-3),
         weight_decay(0.1),
         momentum(0.95),
         nesterov(true),
         {"ns_coefficients",
          Option::Numbers,
          std::vector{3.4445, -4.775, 2.0315},
          "Of the Newton-Schulz polynomial.",
          {.key = "-"},
          {"ns_a", "ns_b", "ns_c"}},
         eps(1e-7),
         {"ns_steps",
          Option::Integer,
          5,
          "The rounds of Newton-Schulz iteration.",
          {.least = 0, .most = 99, .key = "-"}},
         {"adjust_lr_fn",
          Option::Text,
          "",
          "How the rate follows a matrix's shape, by default as originally.",
          {.choices = {"original", "match_rms_adamw"}, .key = "-"}}}},
       muon,
       {.needs_whole_tensors = true, .decouples_decay = true}},
      {{"lion",
        "Lion",
        "Lion, as in its paper: steps by the sign of the momentum, with half of Adam's state.",
        {lr(1e-4), betas(0.9, 0.99), weight_decay(0)}},
       lion,
       {.decouples_decay = true, .ignores_gradient_scale = true}},
  };
  return kinds;
}

}  // namespace onnxgrad
