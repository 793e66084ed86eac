// Element types.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#pragma GCC visibility push(default)
namespace onnxgrad {

/// The values are ONNX's type numbers.
enum class DType : uint8_t {
  Undefined = 0,
  Float32 = 1,
  UInt8 = 2,
  Int8 = 3,
  UInt16 = 4,
  Int16 = 5,
  Int32 = 6,
  Int64 = 7,
  Bool = 9,
  Float16 = 10,
  Float64 = 11,
  UInt32 = 12,
  UInt64 = 13,
  BFloat16 = 16,
  Float8E4M3FN = 17,
  Float8E4M3FNUZ = 18,
  Float8E5M2 = 19,
  Float8E5M2FNUZ = 20,
  UInt4 = 21,
  Int4 = 22,
  Float4E2M1 = 23,
  Float8E8M0 = 24,
  UInt2 = 25,
  Int2 = 26,
  Float6E2M3 = 27,
  Float6E3M2 = 28,
};

/// The name that NumPy and ml_dtypes use, such as "float32".
std::string_view name_of(DType dtype);
/// Undefined for a name or number that is not supported.
DType dtype_named(std::string_view name);
DType dtype_numbered(int64_t onnx_number);

/// The bytes of an element in memory. One of under 8 bits takes a whole byte, as in ml_dtypes.
constexpr size_t size_of(DType dtype) {
  constexpr std::array<uint8_t, 21> kSizes{0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2,
                                           8, 4, 8, 0, 0, 2, 1, 1, 1, 1};
  return dtype >= DType::UInt4 ? 1 : kSizes[static_cast<size_t>(dtype)];
}
/// The bits of an element in a file, where those of under 8 bits are packed.
int bits_of(DType dtype);
bool is_float(DType dtype);
bool is_integer(DType dtype);
bool is_unsigned(DType dtype);
/// A float of fewer than 32 bits.
bool is_narrow(DType dtype);
/// One of the four 8-bit floats with a sign and a mantissa, which leaves out Float8E8M0.
inline bool is_float8(DType dtype) {
  return dtype >= DType::Float8E4M3FN && dtype <= DType::Float8E5M2FNUZ;
}
/// A float of 8 bits, or any type of fewer. Few operators compute in these.
constexpr bool is_compact(DType dtype) { return dtype >= DType::Float8E4M3FN; }

template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, bool>) {
    return DType::Bool;
  } else if constexpr (std::is_floating_point_v<T>) {
    return sizeof(T) == 4 ? DType::Float32 : DType::Float64;
  } else if constexpr (sizeof(T) == 1) {
    return std::is_signed_v<T> ? DType::Int8 : DType::UInt8;
  } else if constexpr (sizeof(T) == 2) {
    return std::is_signed_v<T> ? DType::Int16 : DType::UInt16;
  } else if constexpr (sizeof(T) == 4) {
    return std::is_signed_v<T> ? DType::Int32 : DType::UInt32;
  } else {
    return std::is_signed_v<T> ? DType::Int64 : DType::UInt64;
  }
}

}  // namespace onnxgrad
#pragma GCC visibility pop
