// A matmul by a weight W[N, K] that is stored as codes of a few bits, with a scale and a zero point
// for each block along K.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// W = (codes - zeros) * scales.
struct QuantizedWeight {
  Value codes;          // uint8 [N, K * bits / 8], with a byte's first code in its lowest bits.
  Value scales, zeros;  // [N, blocks], of one float type.

  /// The operands from 1 on of a QuantizedMatMul.
  static QuantizedWeight of(const Values& operands) {
    return {operands[1], operands[2], operands[3]};
  }
};

/// x[M, K] * W^T, or for the backward pass x[M, N] * W.
Value quantized_matmul(Value x, const QuantizedWeight& weight, const Quantization& form);
/// The same by a plain matmul, with a result of type `dtype`.
Value quantized_matmul_definition(Value x, const QuantizedWeight& weight, const Quantization& form,
                                  DType dtype);
/// The gradients of the scales and of the zero points, from that of W.
std::pair<Value, Value> quantization_gradients(Value gradient, const QuantizedWeight& weight,
                                               const Quantization& form);

}  // namespace onnxgrad::ir
