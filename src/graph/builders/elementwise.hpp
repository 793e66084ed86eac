// Builders of constants and elementwise arithmetic. Operands broadcast as in NumPy.
#pragma once

#include <optional>

#include "core/narrow.hpp"
#include "graph/graph.hpp"

namespace onnxgrad::ir {

Value scalar(Graph& graph, DType dtype, double number);
Value full(Graph& graph, const Type& type, double number);
inline Value full_like(Value x, double number) { return full(x.graph(), x.type(), number); }
/// int64 row-major indices.
Value iota(Graph& graph, const Shape& shape);
/// The index along `axis`, in a shape that broadcasts against `like`.
Value iota_along(Value like, int axis);
/// 0, 1, ..., count - 1, in the shape [count, 1, ...] with `unit_axes` ones.
Value count_up(Graph& graph, int64_t count, DType dtype = DType::Int64, int unit_axes = 0);
/// The number that every element of `x` is known to hold, if any.
std::optional<double> uniform_value(Value x);

/// A value, or a number that takes the type of the values beside it.
struct Operand {
  Operand(Value given) : value(given) {}    // NOLINT(google-explicit-constructor)
  Operand(double given) : number(given) {}  // NOLINT(google-explicit-constructor)
  template <std::integral T>
  Operand(T given) : number(static_cast<double>(given)) {}  // NOLINT(google-explicit-constructor)
  Value value;
  double number = 0;
};

Value elementwise(ScalarOp op, std::initializer_list<Operand> operands);
Value cast(Value x, DType dtype);
/// To the nearest finite value of a float type. The gradient passes straight through.
Value saturating_cast(Value x, DType dtype);
inline Value widen(Value x) { return cast(x, wide(x.dtype())); }
/// The narrow state that `x` is the widening of, or else `x`.
Value unwidened(Value x);
/// Rounds a float32 to one of its two neighbours in bf16, so that the mean over `noise`, which is
/// uniform in [0, 1), is `x`.
Value round_stochastically(Value x, Value noise);
/// Uniform in [0, 1), decided by the int64 scalar `key` and each element's row-major index.
Value random_uniform(Value key, const Shape& shape);

inline Value operator-(Value x) { return elementwise(ScalarOp::Neg, {x}); }
inline Value operator+(Operand a, Operand b) { return elementwise(ScalarOp::Add, {a, b}); }
inline Value operator-(Operand a, Operand b) { return elementwise(ScalarOp::Sub, {a, b}); }
inline Value operator*(Operand a, Operand b) { return elementwise(ScalarOp::Mul, {a, b}); }
inline Value operator/(Operand a, Operand b) { return elementwise(ScalarOp::Div, {a, b}); }
inline Value operator%(Operand a, Operand b) { return elementwise(ScalarOp::Remainder, {a, b}); }
inline Value operator<(Operand a, Operand b) { return elementwise(ScalarOp::Less, {a, b}); }
inline Value operator<=(Operand a, Operand b) { return elementwise(ScalarOp::LessEqual, {a, b}); }
inline Value operator>(Operand a, Operand b) { return b < a; }
inline Value operator>=(Operand a, Operand b) { return b <= a; }
inline Value equal(Operand a, Operand b) { return elementwise(ScalarOp::Equal, {a, b}); }
inline Value maximum(Operand a, Operand b) { return elementwise(ScalarOp::Max, {a, b}); }
inline Value minimum(Operand a, Operand b) { return elementwise(ScalarOp::Min, {a, b}); }
inline Value logical_not(Value x) { return equal(x, 0); }
inline Value logical_and(Value a, Value b) { return minimum(a, b); }
inline Value logical_or(Value a, Value b) { return maximum(a, b); }
inline Value operator&(Value a, Operand b) { return elementwise(ScalarOp::BitAnd, {a, b}); }
inline Value operator|(Value a, Operand b) { return elementwise(ScalarOp::BitOr, {a, b}); }
inline Value operator<<(Value a, Operand b) { return elementwise(ScalarOp::ShiftLeft, {a, b}); }
inline Value operator>>(Value a, Operand b) { return elementwise(ScalarOp::ShiftRight, {a, b}); }
inline Value is_nan(Value x) { return logical_not(equal(x, x)); }

inline Value abs(Value x) { return elementwise(ScalarOp::Abs, {x}); }
inline Value relu(Value x) { return elementwise(ScalarOp::Relu, {x}); }
inline Value floor(Value x) { return elementwise(ScalarOp::Floor, {x}); }
inline Value ceil(Value x) { return elementwise(ScalarOp::Ceil, {x}); }
inline Value round(Value x) { return elementwise(ScalarOp::Round, {x}); }
inline Value sqrt(Value x) { return elementwise(ScalarOp::Sqrt, {x}); }
inline Value exp(Value x) { return elementwise(ScalarOp::Exp, {x}); }
inline Value expm1(Value x) { return elementwise(ScalarOp::Expm1, {x}); }
inline Value log(Value x) { return elementwise(ScalarOp::Log, {x}); }
inline Value log1p(Value x) { return elementwise(ScalarOp::Log1p, {x}); }
inline Value tanh(Value x) { return elementwise(ScalarOp::Tanh, {x}); }
inline Value sigmoid(Value x) { return elementwise(ScalarOp::Sigmoid, {x}); }
inline Value erf(Value x) { return elementwise(ScalarOp::Erf, {x}); }
inline Value sin(Value x) { return elementwise(ScalarOp::Sin, {x}); }
inline Value cos(Value x) { return elementwise(ScalarOp::Cos, {x}); }
inline Value square(Value x) { return x * x; }
inline Value clamp(Value x, Operand low, Operand high) {
  return elementwise(ScalarOp::Clamp, {x, low, high});
}
inline Value select(Value condition, Operand a, Operand b) {
  return elementwise(ScalarOp::Select, {condition, a, b});
}
Value pow(Value base, Operand exponent);
/// As a float32.
Value power_of_two(Value exponent);
/// total^(1 / power), the last step of a p-norm. Its gradient at zero is zero.
Value root_of_sum(Value total, double power);
Value sign(Value x);
/// log(1 + exp(x)), without overflow.
Value softplus(Value x);
Value gelu(Value given, bool tanh_form);

}  // namespace onnxgrad::ir
