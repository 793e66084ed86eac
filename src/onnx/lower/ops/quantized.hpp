// Casts between floats and quantized integers that keep the gradient, by a straight-through
// estimator.
#pragma once

#include <cmath>

#include "graph/builders.hpp"

namespace onnxgrad::onnx {

/// The lowest and highest values of an integer type of at most 32 bits.
inline std::pair<double, double> integer_range(DType dtype) {
  const double span = std::ldexp(1, bits_of(dtype)), lowest = is_unsigned(dtype) ? 0 : -span / 2;
  return {lowest, lowest + span - 1};
}

/// Casts `whole`, a float that holds whole numbers, to an integer type. The result's gradient goes
/// to `receiver`.
inline ir::Value quantized(ir::Value whole, ir::Value receiver, DType dtype) {
  return ir::cast(ir::pass_gradient(whole, receiver), dtype);
}

/// As `cast`, but it looks through the integer cast of `quantized`, so that the gradient flows.
inline ir::Value unquantized(ir::Value x, DType dtype) {
  const bool has_form =
      is_integer(x.dtype()) && is_float(dtype) && x.node().is(ir::ScalarOp::Cast) &&
      x.operand(0).node().op == ir::Op::StopGradient && x.operand(0).node().inputs.size() == 2;
  return ir::cast(has_form ? x.operand(0) : x, dtype);
}

}  // namespace onnxgrad::onnx
