// One encoder and one decoder serve every narrow format.
#include "core/narrow.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

namespace onnxgrad {
float decode_narrow(DType dtype, uint16_t bits) {
  const NarrowFormat format = format_of(dtype);
  const int magnitude = bits & (format.sign - 1);
  const float sign = (bits & format.sign) != 0 ? -1.0F : 1.0F;
  if (format.has_infinity && magnitude == format.largest + 1) {
    return sign * std::numeric_limits<float>::infinity();
  }
  if ((bits == format.nan && bits != 0) || magnitude > format.largest) {
    return std::numeric_limits<float>::quiet_NaN();
  }
  if (dtype == DType::Float8E8M0) return std::ldexp(1.0F, bits - format.bias);
  const int exponent = std::max(magnitude >> format.mantissa_bits, 1);
  const int significand = magnitude - ((exponent - 1) << format.mantissa_bits);
  return sign *
         std::ldexp(static_cast<float>(significand), exponent - format.bias - format.mantissa_bits);
}

uint16_t encode_narrow(DType dtype, double value) {
  const NarrowFormat format = format_of(dtype);
  if (dtype == DType::Float8E8M0) {
    // It has powers of two alone, and ties round up. Kernels flush the smallest to zero.
    if (value == 0) return 0;
    if (!(value > 0 && value < 0x1.8p127)) return format.nan;
    return static_cast<uint16_t>(std::max(std::ilogb(value / 0.75) + format.bias, 0));
  }
  const int sign = std::signbit(value) ? format.sign : 0;
  if (std::isnan(value)) return static_cast<uint16_t>(sign | format.nan);
  int magnitude = format.largest + 1;
  if (value == 0) {
    magnitude = 0;
  } else if (std::isfinite(value)) {
    const int exponent = std::max(std::ilogb(value) + format.bias, 1);
    const double significand =
        std::nearbyint(std::ldexp(std::abs(value), format.mantissa_bits + format.bias - exponent));
    // A significand that rounds up to the next power of two carries into the exponent.
    magnitude = ((exponent - 1) << format.mantissa_bits) + static_cast<int>(significand);
  }
  if (format.nan == 0) magnitude = std::min<int>(magnitude, format.largest);
  if (magnitude > format.largest) {
    return static_cast<uint16_t>(sign | (format.has_infinity ? format.largest + 1 : format.nan));
  }
  if (magnitude == 0 && !format.has_negative_zero()) return 0;
  return static_cast<uint16_t>(sign | magnitude);
}

double largest_finite(DType dtype) {
  if (is_narrow(dtype)) return decode_narrow(dtype, format_of(dtype).largest);
  return dtype == DType::Float32 ? std::numeric_limits<float>::max()
                                 : std::numeric_limits<double>::max();
}

Tensor saturated(const Tensor& tensor, DType dtype) {
  if (!is_narrow(dtype)) return tensor.astype(dtype);
  const auto largest = static_cast<float>(largest_finite(dtype));
  const Tensor wide = tensor.astype(DType::Float32);
  for (float& value : std::span(wide.data<float>(), wide.size())) {
    if (!std::isinf(value) || is_float8(dtype)) value = std::clamp(value, -largest, largest);
  }
  return wide.astype(dtype);
}

}  // namespace onnxgrad
