// Elementwise arithmetic, comparisons, MatMul and Gemm.
#include <limits>

#include "onnx/lower/ops/float8.hpp"
#include "passes/patterns.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Before opset 7, the second operand is aligned at `axis`.
Value second_operand(Node& node) {
  const Value b = node.input(1);
  if (node.opset() >= 7) return b;
  const int rank = node.input(0).rank();
  const int64_t axis = node.integer("axis", rank - b.rank());
  if (!node.flag("broadcast") || b.size() == 1) return b;
  Shape shape = b.shape();
  shape.resize(std::max(rank - normalize_axis(axis, rank), b.rank()), 1);
  return reshape(b, shape);
}

Value truth(Value x) {
  if (x.dtype() != DType::Bool) fail("it takes bool, but got {}", x.dtype());
  return x;
}

Value power(Value base, Value exponent) {
  if (is_float(base.dtype()) || !is_float(exponent.dtype())) {
    return pow(base, cast(exponent, base.dtype()));
  }
  return cast(pow(cast(base, DType::Float64), cast(exponent, DType::Float64)), base.dtype());
}

Value modulo(Node& node) {
  const Value divisor = node.input(1);
  const Value rest = node.input(0) % divisor;
  if (node.flag("fmod")) return rest;
  return select(sign(rest) * sign(divisor) < 0, rest + divisor, rest);
}

Value matrix_product(Node& node) {
  const Value a = node.input(0), b = node.input(1);
  if (is_scaled_fp8_op(node)) return scaled_result(node, matmul(a, b, DType::Float32));
  const Value attended = match_attention(a, b);
  return attended ? attended : matmul(a, b);
}

Value is_infinite(Node& node) {
  const Value x = node.input(0);
  Value found = full(x.graph(), {DType::Bool, x.shape()}, 0);
  if (node.flag("detect_positive", true)) found = equal(widen(x), kInfinity);
  return node.flag("detect_negative", true) ? logical_or(found, equal(widen(x), -kInfinity))
                                            : found;
}

Value gemm(Node& node) {
  Value a = node.input(0);
  Value b = node.input(1);
  if ((a.rank() != 2 && node.opset() < 29) || b.rank() != 2) {
    fail("it takes two matrices, but got {} and {}", a.shape(), b.shape());
  }
  if (node.flag("transA") && a.rank() > 1) a = transpose_matrix(a);
  if (node.flag("transB")) b = transpose_matrix(b);
  node.attribute("broadcast");
  const Value product = matmul(a, b) * node.number("alpha", 1);
  const double beta = node.number("beta", 1);
  if (!node.optional(2) || beta == 0) return product;
  return product + broadcast_to(node.input(2) * beta, product.shape());
}

/// Exporters write atan2(y, x) as Atan(y / x). Through the quotient, its gradient would be NaN
/// where x is 0, so it goes through the linearisation (x dy - y dx) / (x^2 + y^2) instead.
Value arctangent(Value slope) {
  const Value angle = elementwise(ScalarOp::Atan, {slope});
  if (!slope.node().is(ScalarOp::Div)) return angle;
  const Value y = widen(slope.operand(0)), x = widen(slope.operand(1));
  const Value squares = square(x) + square(y);
  const auto share = [&](Value part) {
    return stop_gradient(select(equal(squares, 0), 0, part / squares));
  };
  return pass_gradient(angle, cast(y * share(x) - x * share(y), angle.dtype()));
}

Value fold(const Values& values, Value (*combine)(Operand, Operand)) {
  Value total = values[0];
  for (const Value value : std::span(values).subspan(1)) total = combine(total, value);
  return total;
}

void add_unary(Registry& registry) {
  const auto add = [&](const char* name, const char* roles, Value (*apply)(Value)) {
    registry.add(name, roles, [apply](Node& node) { return apply(node.input(0)); });
  };
  add("Neg", "d", [](Value x) { return -x; });
  add("Abs", "d", ir::abs);
  add("Sqrt", "d", ir::sqrt);
  add("Exp", "d", ir::exp);
  add("Log", "d", match_log_sum_exp);
  add("Expm1", "d", ir::expm1);
  add("Log1p", "d", ir::log1p);
  for (const ScalarOp op : {ScalarOp::Asin, ScalarOp::Acos, ScalarOp::Asinh, ScalarOp::Acosh}) {
    registry.add(std::string(info(op).name), "d",
                 [op](Node& node) { return elementwise(op, {node.input(0)}); });
  }
  add("Atan", "d", arctangent);
  add("Erf", "d", ir::erf);
  add("Sin", "d", ir::sin);
  add("Cos", "d", ir::cos);
  add("Tan", "d", [](Value x) { return sin(x) / cos(x); });
  add("Sinh", "d", [](Value x) { return 0.5 * (expm1(x) - expm1(-x)); });
  add("Cosh", "d", [](Value x) { return 0.5 * (exp(x) + exp(-x)); });
  add("Atanh", "d", [](Value x) { return 0.5 * (log1p(x) - log1p(-x)); });
  add("Reciprocal", "d", [](Value x) { return 1 / x; });
  add("Floor", "s", ir::floor);
  add("Ceil", "s", ir::ceil);
  add("Round", "s", ir::round);
  add("Sign", "s", [](Value x) { return select(is_nan(x), stop_gradient(x), sign(x)); });
  add("IsNaN", "s", is_nan);
  add("Not", "s", [](Value x) { return logical_not(truth(x)); });
}

/// Treats x + (q - x) as the straight-through estimator x + (q - x).detach(), whose detach the
/// exporter has dropped. There is no other reason to write q that way.
Value addition(Value a, Value b) {
  for (const auto& [x, difference] : {std::pair(a, b), {b, a}}) {
    if (is_float(x.dtype()) && difference.node().is(ScalarOp::Sub) &&
        difference.type() == x.type() && difference.operand(1).id() == x.id() &&
        difference.operand(0).id() != x.id() && !x.graph().is_fixed(x))
      return pass_gradient(a + b, x);
  }
  return a + b;
}

void add_binary(Registry& registry) {
  const auto add = [&](const char* name, const char* roles, Value (*apply)(Value, Value)) {
    registry.add(name, roles,
                 [apply](Node& node) { return apply(node.input(0), second_operand(node)); });
  };
  add("Add", "d", addition);
  add("Sub", "d", [](Value a, Value b) { return a - b; });
  add("Mul", "d", [](Value a, Value b) { return a * b; });
  add("Div", "d", [](Value a, Value b) { return a / b; });
  add("Pow", "d", power);
  add("Equal", "s", [](Value a, Value b) { return equal(a, b); });
  add("Less", "s", [](Value a, Value b) { return a < b; });
  add("LessOrEqual", "s", [](Value a, Value b) { return a <= b; });
  add("Greater", "s", [](Value a, Value b) { return a > b; });
  add("GreaterOrEqual", "s", [](Value a, Value b) { return a >= b; });
  add("And", "s", [](Value a, Value b) { return logical_and(truth(a), b); });
  add("Or", "s", [](Value a, Value b) { return logical_or(truth(a), b); });
  add("Xor", "s", [](Value a, Value b) { return logical_not(equal(truth(a), b)); });
}

}  // namespace

void add_arithmetic(Registry& registry) {
  add_unary(registry);
  add_binary(registry);
  registry.add("Sum", "d", [](Node& node) { return fold(node.all_inputs(), operator+); });
  registry.add("Max", "d", [](Node& node) { return fold(node.all_inputs(), maximum); });
  registry.add("Min", "d", [](Node& node) { return fold(node.all_inputs(), minimum); });
  registry.add("Mean", "d", [](Node& node) {
    return fold(node.all_inputs(), operator+) / static_cast<double>(node.inputs().size());
  });
  registry.add("Where", "sd",
               [](Node& node) { return select(node.input(0), node.input(1), node.input(2)); });
  registry.add("Mod", "d", modulo);
  registry.add("IsInf", "s", is_infinite);
  registry.add("Det", "d", [](Node& node) { return determinant(node.input(0)); });
  registry.add("MatMul", "wws", matrix_product);
  registry.add("Gemm", "w", gemm);
}

}  // namespace onnxgrad::onnx
