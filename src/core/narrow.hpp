// "Narrow" floats, of 16 bits and fewer (fp16, bf16, FP8, FP6, FP4): their formats, and exact
// scalar conversion.
#pragma once

#include <cstdint>

#include "onnxgrad/tensor.hpp"

namespace onnxgrad {

struct NarrowFormat {
  int mantissa_bits;
  int bias;
  uint16_t sign;
  uint16_t largest;  // The bits of the largest finite value.
  uint16_t nan;      // 0 if it has none.
  bool has_infinity;

  bool has_negative_zero() const { return nan != sign; }
};

constexpr NarrowFormat format_of(DType dtype) {
  switch (dtype) {
    case DType::Float16: return {10, 15, 0x8000, 0x7BFF, 0x7E00, true};
    case DType::BFloat16: return {7, 127, 0x8000, 0x7F7F, 0x7FC0, true};
    case DType::Float8E4M3FN: return {3, 7, 0x80, 0x7E, 0x7F, false};
    case DType::Float8E4M3FNUZ: return {3, 8, 0x80, 0x7F, 0x80, false};
    case DType::Float8E5M2: return {2, 15, 0x80, 0x7B, 0x7E, true};
    case DType::Float4E2M1: return {1, 1, 0x8, 0x7, 0, false};
    case DType::Float6E2M3: return {3, 1, 0x20, 0x1F, 0, false};
    case DType::Float6E3M2: return {2, 3, 0x20, 0x1F, 0, false};
    case DType::Float8E8M0: return {0, 127, 0x100, 0xFE, 0xFF, false};
    default: return {2, 16, 0x80, 0x7F, 0x80, false};
  }
}

/// The type that sums and statistics of `dtype` are kept in.
inline DType wide(DType dtype) { return is_narrow(dtype) ? DType::Float32 : dtype; }
/// `tensor` itself, unless it is narrow.
inline Tensor widened(const Tensor& tensor) {
  return is_narrow(tensor.dtype()) ? tensor.astype(DType::Float32) : tensor;
}

float decode_narrow(DType dtype, uint16_t bits);

/// Rounds to nearest even. What overflows becomes Inf, or else NaN, or else the largest value.
uint16_t encode_narrow(DType dtype, double value);

/// The largest finite value of any float type.
double largest_finite(DType dtype);

/// A contiguous copy in a float type, in which finite values that are too large become the largest
/// that it has.
Tensor saturated(const Tensor& tensor, DType dtype);

}  // namespace onnxgrad
