// PopART's FP8 form of MatMul, Conv and ConvTranspose: both operands are FP8, input 2 is an integer
// log2_scale, and the result is float16(op(A, B) * 2^log2_scale).
#pragma once

#include "onnx/lower/node.hpp"

namespace onnxgrad::onnx {

/// Two to the power of input `index`, which it checks, as a float32.
ir::Value scale_from_log2(Node& node, size_t index);

/// Whether inputs 0 and 1 are FP8, so that input 2 is their scale. Refuses any mixture.
bool is_scaled_fp8_op(Node& node);
/// The result of such a node, from its unscaled float32 matmul or convolution.
inline ir::Value scaled_result(Node& node, ir::Value product) {
  return ir::cast(product * scale_from_log2(node, 2), DType::Float16);
}

}  // namespace onnxgrad::onnx
