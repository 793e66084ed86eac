// Validates the operands and the log2_scale of FP8 operators.
#include "onnx/lower/ops/float8.hpp"

namespace onnxgrad::onnx {

ir::Value scale_from_log2(Node& node, size_t index) {
  const ir::Value exponent = node.optional(index);
  if (!exponent) fail("with FP8, it needs log2_scale as input {}", index);
  if (exponent.dtype() != DType::Int32)
    fail("log2_scale must be int32, but is {}", exponent.dtype());
  if (exponent.rank() != 0)
    fail("log2_scale must be a scalar, of rank 0, but has the shape {}", exponent.shape());
  ir::check_within(exponent, -32, 31, "log2_scale must be in the range [-32, 31], but is {}");
  return ir::power_of_two(exponent);
}

bool is_scaled_fp8_op(Node& node) {
  const DType a = node.input(0).dtype();
  const DType b = node.input(1).dtype();
  if (is_float8(a) != is_float8(b))
    fail("both operands must be FP8 or neither, but they are {} and {}", a, b);
  const ir::Value third = node.optional(2);
  if (!is_float8(a) && third && (node.proto().is("MatMul") || is_integer(third.dtype()))) {
    fail("input 2 is a log2_scale, which needs FP8 operands, but they are {} and {}", a, b);
  }
  return is_float8(a);
}

}  // namespace onnxgrad::onnx
