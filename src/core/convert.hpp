// Moving runs of elements between any stored type and float, double or int64_t.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>

#include "onnxgrad/dtype.hpp"

namespace onnxgrad {

/// A cast that is defined for every value: a float saturates to int64_t, NaN gives 0, and a
/// narrower integer then wraps.
template <class To, class From>
To convert(From value) {
  if constexpr (std::is_same_v<To, bool>) {
    return value != 0;
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    constexpr auto kLimit = static_cast<From>(0x1p63);
    if (value > -kLimit && value < kLimit) return static_cast<To>(static_cast<int64_t>(value));
    if (std::is_same_v<To, uint64_t> && value > 0 && value < 2 * kLimit) {
      return static_cast<To>(static_cast<uint64_t>(value));
    }
    if (value > 0) return std::numeric_limits<To>::max();
    return value < 0 ? std::numeric_limits<To>::min() : 0;
  } else {
    return static_cast<To>(value);
  }
}

/// Reads `count` elements that lie `stride` elements apart.
template <class T>
void load_elements(DType dtype, const void* source, int64_t stride, int64_t count, T* values);

/// Writes `count` elements, `stride` elements apart.
template <class T>
void store_elements(const T* values, int64_t count, DType dtype, void* target, int64_t stride);

/// The address of the element `offset` elements after `base`.
inline void* advance(void* base, int64_t offset, size_t element_size) {
  return static_cast<char*>(base) + offset * static_cast<int64_t>(element_size);
}
inline const void* advance(const void* base, int64_t offset, size_t element_size) {
  return static_cast<const char*>(base) + offset * static_cast<int64_t>(element_size);
}

}  // namespace onnxgrad
