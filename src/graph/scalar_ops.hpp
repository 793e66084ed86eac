// The table of scalar operations that elementwise primitives apply.
#pragma once

#include <cstdint>
#include <string_view>

namespace onnxgrad::ir {

// Name, number of operands, and the types that it takes: Any, or only one kind.
#define ONNXGRAD_SCALAR_OPS(X) \
  X(Cast, 1, Any)              \
  X(Neg, 1, Any)               \
  X(Abs, 1, Any)               \
  X(Relu, 1, Any)              \
  X(Floor, 1, Float)           \
  X(Ceil, 1, Float)            \
  X(Round, 1, Float)           \
  X(Sqrt, 1, Float)            \
  X(Exp, 1, Float)             \
  X(Expm1, 1, Float)           \
  X(Log, 1, Float)             \
  X(Log1p, 1, Float)           \
  X(Tanh, 1, Float)            \
  X(Sigmoid, 1, Float)         \
  X(Erf, 1, Float)             \
  X(Sin, 1, Float)             \
  X(Cos, 1, Float)             \
  X(Asin, 1, Float)            \
  X(Acos, 1, Float)            \
  X(Atan, 1, Float)            \
  X(Asinh, 1, Float)           \
  X(Acosh, 1, Float)           \
  X(Add, 2, Any)               \
  X(Sub, 2, Any)               \
  X(Mul, 2, Any)               \
  X(Div, 2, Any)               \
  X(Remainder, 2, Any)         \
  X(Pow, 2, Any)               \
  X(Max, 2, Any)               \
  X(Min, 2, Any)               \
  X(BitAnd, 2, Integer)        \
  X(BitOr, 2, Integer)         \
  X(BitXor, 2, Integer)        \
  X(ShiftLeft, 2, Integer)     \
  X(ShiftRight, 2, Integer)    \
  X(Equal, 2, Any)             \
  X(Less, 2, Any)              \
  X(LessEqual, 2, Any)         \
  X(Random, 2, Any)            \
  X(Clamp, 3, Any)             \
  X(Select, 3, Any)

/// Max, Min, Relu and Clamp pass NaN on. Remainder has the dividend's sign, and integer division
/// by zero gives 0. A shift by a negative amount shifts all bits out. Random maps an int64 key and
/// index to a float32 in [0, 1).
enum class ScalarOp : uint8_t {
#define ONNXGRAD_ENUMERATE(name, operands, types) name,
  ONNXGRAD_SCALAR_OPS(ONNXGRAD_ENUMERATE)
#undef ONNXGRAD_ENUMERATE
};

struct ScalarOpInfo {
  enum Types : uint8_t { Any, Float, Integer };
  std::string_view name;
  int operands;
  Types types;
};

inline constexpr ScalarOpInfo kScalarOps[] = {
#define ONNXGRAD_DESCRIBE(name, operands, types) {#name, operands, ScalarOpInfo::types},
    ONNXGRAD_SCALAR_OPS(ONNXGRAD_DESCRIBE)
#undef ONNXGRAD_DESCRIBE
};

constexpr const ScalarOpInfo& info(ScalarOp op) { return kScalarOps[static_cast<size_t>(op)]; }

constexpr bool is_comparison(ScalarOp op) {
  return op == ScalarOp::Equal || op == ScalarOp::Less || op == ScalarOp::LessEqual;
}

}  // namespace onnxgrad::ir
