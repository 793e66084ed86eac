// Floats of 16 and 8 bits: their formats, and exact conversion one value at a time.
#pragma once

#include <cstdint>

#include "onnxgrad/dtype.hpp"

namespace onnxgrad {

float decode_narrow(DType dtype, uint16_t bits);

/// Rounds to nearest even. What overflows becomes Inf, or NaN in a format that has no Inf.
uint16_t encode_narrow(DType dtype, double value);

/// The largest finite value of any float type.
double largest_finite(DType dtype);

}  // namespace onnxgrad
