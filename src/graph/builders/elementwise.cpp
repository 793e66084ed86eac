// Type checks, broadcasting and identities of elementwise arithmetic.
#include "graph/builders/elementwise.hpp"

#include <cmath>
#include <numbers>

#include "core/fail.hpp"
#include "core/narrow.hpp"
#include "graph/builders/views.hpp"

namespace onnxgrad::ir {
namespace {

bool holds(Value x, double number) { return uniform_value(x) == number; }

/// The operand that the operation would only copy, if there is one.
Value identity_of(ScalarOp op, const Values& x) {
  switch (op) {
    case ScalarOp::Add: return holds(x[0], 0) ? x[1] : holds(x[1], 0) ? x[0] : Value();
    case ScalarOp::Sub: return holds(x[1], 0) ? x[0] : Value();
    case ScalarOp::Mul: return holds(x[0], 1) ? x[1] : holds(x[1], 1) ? x[0] : Value();
    case ScalarOp::Div: return holds(x[1], 1) ? x[0] : Value();
    case ScalarOp::Neg: return x[0].node().is(ScalarOp::Neg) ? x[0].operand(0) : Value();
    case ScalarOp::Select:
      if (holds(x[0], 1) || x[1].id() == x[2].id()) return x[1];
      return holds(x[0], 0) ? x[2] : Value();
    default: return {};
  }
}

/// Computes on the smallest shape that holds every distinct result, and broadcasts afterwards.
Value apply(ScalarOp op, Values operands, DType dtype) {
  Shape shape;
  for (const Value x : operands) shape = broadcast_shapes(std::move(shape), x.shape());
  if (const Value same = identity_of(op, operands)) return broadcast_to(same, shape);
  Shape distinct(shape.size(), 1);
  for (Value& x : operands) {
    x = unbroadcast(x);
    distinct = broadcast_shapes(std::move(distinct), x.shape());
  }
  for (Value& x : operands) x = broadcast_to(x, distinct);
  return broadcast_to(operands[0].graph().add(Op::Elementwise, operands, {{dtype, distinct}}, op),
                      shape);
}

}  // namespace

Value scalar(Graph& graph, DType dtype, double number) {
  return graph.constant(Tensor::scalar(dtype, number));
}

Value full(Graph& graph, const Type& type, double number) {
  return broadcast_to(scalar(graph, type.dtype, number), type.shape);
}

Value iota(Graph& graph, const Shape& shape) {
  return graph.add(Op::Iota, {}, {{DType::Int64, shape}});
}

Value iota_along(Value like, int axis) {
  Shape shape(like.rank(), 1);
  shape[normalize_axis(axis, like.rank())] = like.size(axis);
  return iota(like.graph(), shape);
}

Value count_up(Graph& graph, int64_t count, DType dtype, int unit_axes) {
  Shape shape(1 + unit_axes, 1);
  shape[0] = count;
  return cast(iota(graph, shape), dtype);
}

std::optional<double> uniform_value(Value x) {
  while (is_view(x.node().op) && x.node().op != Op::Proxy) x = x.operand(0);
  if (x.node().op != Op::Constant || x.size() != 1) return std::nullopt;
  return x.node().get<Stored>().tensor.item();
}

Value elementwise(ScalarOp op, std::initializer_list<Operand> operands) {
  const std::string_view name = info(op).name;
  const bool selects = op == ScalarOp::Select;
  const Operand* data = operands.begin() + (selects ? 1 : 0);
  const Operand* typed = std::find_if(data, operands.end(), [](const Operand& operand) {
    return static_cast<bool>(operand.value);
  });
  if (typed == operands.end()) fail("{} needs an operand that has a type", name);
  const DType dtype = typed->value.dtype();
  if (info(op).types == ScalarOpInfo::Float && !is_float(dtype)) {
    fail("{} takes floats, but got {}", name, dtype);
  }
  if (info(op).types == ScalarOpInfo::Integer && !is_integer(dtype)) {
    fail("{} takes integers, but got {}", name, dtype);
  }
  Values values;
  values.reserve(operands.size());
  for (const Operand& operand : operands) {
    const DType expected = &operand < data ? DType::Bool : dtype;
    const Value x =
        operand.value ? operand.value : scalar(typed->value.graph(), dtype, operand.number);
    if (x.dtype() != expected) fail("{} needs {} here, but got {}", name, expected, x.dtype());
    values.push_back(x);
  }
  return apply(op, std::move(values), is_comparison(op) ? DType::Bool : dtype);
}

Value cast(Value x, DType dtype) {
  return x.dtype() == dtype ? x : apply(ScalarOp::Cast, {x}, dtype);
}

Value saturating_cast(Value x, DType dtype) {
  x = is_float(x.dtype()) ? widen(x) : cast(x, DType::Float32);
  return cast(pass_gradient(clamp(x, -largest_finite(dtype), largest_finite(dtype)), x), dtype);
}

Value unwidened(Value x) {
  const bool is_widening = x.node().is(ScalarOp::Cast) && x.dtype() == DType::Float32 &&
                           x.operand(0).node().op == Op::State && is_narrow(x.operand(0).dtype());
  return is_widening ? x.operand(0) : x;
}

Value round_stochastically(Value x, Value noise) {
  const auto rounded = [](Value y) { return widen(cast(y, DType::BFloat16)); };
  const Value nearest = rounded(x);
  // This is from 0.625 to 1.25 times the gap to either neighbour, so it rounds to that.
  const Value step = abs(nearest) * (1.25 / 256);
  const Value other = rounded(select(x < nearest, nearest - step, nearest + step));
  return cast(select(noise * abs(other - nearest) < abs(x - nearest), other, nearest),
              DType::BFloat16);
}

Value random_uniform(Value key, const Shape& shape) {
  return apply(ScalarOp::Random, {key, iota(key.graph(), shape)}, DType::Float32);
}

Value pow(Value base, Operand exponent) {
  const std::optional<double> power =
      exponent.value ? uniform_value(exponent.value) : exponent.number;
  Value result;
  if (power == 1) result = base;
  if (power == 2) result = base * base;
  if (power == 3) result = base * base * base;
  if (is_float(base.dtype())) {
    if (power == 0.5) result = sqrt(base);
    if (power == -0.5) result = 1 / sqrt(base);
    if (power == -1) result = 1 / base;
  }
  if (!result) return elementwise(ScalarOp::Pow, {base, exponent});
  if (!exponent.value) return result;
  return broadcast_to(result, broadcast_shapes(base.shape(), exponent.value.shape()));
}

Value power_of_two(Value exponent) {
  return elementwise(ScalarOp::Pow, {2, cast(exponent, DType::Float32)});
}

Value root_of_sum(Value total, double power) {
  const Value is_zero = equal(total, 0);
  return select(is_zero, 0, pow(select(is_zero, 1, total), 1 / power));
}

Value sign(Value x) { return cast(x > 0, x.dtype()) - cast(x < 0, x.dtype()); }

// Max splits its gradient at a tie, and Abs has none at zero, which adds up to the right 1/2.
Value softplus(Value x) { return maximum(x, 0) + log1p(exp(-abs(x))); }

Value gelu(Value given, bool tanh_form) {
  const Value x = widen(given);
  if (!tanh_form) return cast(0.5 * x * (1 + erf(x * (1 / std::numbers::sqrt2))), given.dtype());
  // This is 0.5 * (1 + tanh(u)) as sigmoid(2 * u), which does not cancel in the tail.
  const double slope = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return cast(x * sigmoid(x * (slope + slope * 0.044715 * square(x))), given.dtype());
}

}  // namespace onnxgrad::ir
