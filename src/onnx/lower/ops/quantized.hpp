// Integers that were rounded from floats. The gradient passes straight through them.
#pragma once

#include <cmath>

#include "graph/builders.hpp"

namespace onnxgrad::onnx {

/// Of a type of at most 32 bits.
inline std::pair<double, double> integer_range(DType dtype) {
  const double span = std::ldexp(1, bits_of(dtype)), lowest = is_unsigned(dtype) ? 0 : -span / 2;
  return {lowest, lowest + span - 1};
}

/// `whole`, a float that holds whole numbers, as an integer type. Its gradient goes to `receiver`.
inline ir::Value quantized(ir::Value whole, ir::Value receiver, DType dtype) {
  return ir::cast(ir::pass_gradient(whole, receiver), dtype);
}

/// As `cast`, but what `quantized` made keeps its gradient.
inline ir::Value unquantized(ir::Value x, DType dtype) {
  const bool has_form =
      is_integer(x.dtype()) && is_float(dtype) && x.node().is(ir::ScalarOp::Cast) &&
      x.operand(0).node().op == ir::Op::StopGradient && x.operand(0).node().inputs.size() == 2;
  return ir::cast(has_form ? x.operand(0) : x, dtype);
}

}  // namespace onnxgrad::onnx
