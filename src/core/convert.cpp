// The conversion loops, one for each stored type.
#include "core/convert.hpp"

#include <bit>
#include <vector>

#include "core/narrow.hpp"

namespace onnxgrad {
namespace {

/// Calls `visit` with a value of the C++ type that holds the bits of `dtype`.
template <class Visit>
void with_storage(DType dtype, Visit&& visit) {
  switch (dtype) {
    case DType::Float32: return visit(float{});
    case DType::Float64: return visit(double{});
    case DType::Int8: return visit(int8_t{});
    case DType::Int16: return visit(int16_t{});
    case DType::Int32: return visit(int32_t{});
    case DType::Int64: return visit(int64_t{});
    case DType::UInt32: return visit(uint32_t{});
    case DType::UInt64: return visit(uint64_t{});
    default: return size_of(dtype) == 2 ? visit(uint16_t{}) : visit(uint8_t{});
  }
}

// Whole models are converted between the 16-bit types and float32, for which the general code of
// narrow.hpp is too slow.

float from_bf16_bits(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

uint16_t to_bf16_bits(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
  return is_nan ? (bits >> 16 & 0x8000) | 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

const float* float16_values() {
  static const std::vector<float> table = [] {
    std::vector<float> values;
    for (int bits = 0; bits < 1 << 16; ++bits)
      values.push_back(decode_narrow(DType::Float16, bits));
    return values;
  }();
  return table.data();
}

}  // namespace

template <class T>
void load_elements(DType dtype, const void* source, int64_t stride, int64_t count, T* values) {
  with_storage(dtype, [&]<class Stored>(Stored) {
    const auto* elements = static_cast<const Stored*>(source);
    const auto each = [&](auto read) {
      for (int64_t i = 0; i < count; ++i) values[i] = convert<T>(read(elements[i * stride]));
    };
    if constexpr (std::is_unsigned_v<Stored> && sizeof(Stored) <= 2) {
      if (dtype == DType::Bool) return each([](Stored bits) { return bits != 0; });
      if (dtype == DType::BFloat16) return each([](Stored bits) { return from_bf16_bits(bits); });
      if (dtype == DType::Float16 && count >= 256)
        return each([table = float16_values()](Stored bits) { return table[bits]; });
      if (is_narrow(dtype)) return each([&](Stored bits) { return decode_narrow(dtype, bits); });
      if (is_compact(dtype)) {
        const int mask = (1 << bits_of(dtype)) - 1, sign = is_unsigned(dtype) ? 0 : mask / 2 + 1;
        return each([&](Stored bits) { return ((bits & mask) ^ sign) - sign; });
      }
    }
    each([](Stored value) { return value; });
  });
}

template <class T>
void store_elements(const T* values, int64_t count, DType dtype, void* target, int64_t stride) {
  with_storage(dtype, [&]<class Stored>(Stored) {
    auto* elements = static_cast<Stored*>(target);
    const auto each = [&](auto write) {
      for (int64_t i = 0; i < count; ++i) elements[i * stride] = convert<Stored>(write(values[i]));
    };
    if constexpr (std::is_unsigned_v<Stored> && sizeof(Stored) <= 2) {
      if (dtype == DType::Bool) return each([](T value) { return value != 0; });
      if constexpr (std::is_same_v<T, float>) {
        if (dtype == DType::BFloat16) return each([](T value) { return to_bf16_bits(value); });
      }
      if (is_narrow(dtype)) {
        return each([&](T value) { return encode_narrow(dtype, static_cast<double>(value)); });
      }
      if (is_compact(dtype)) {
        const int mask = (1 << bits_of(dtype)) - 1;
        return each([&](T value) { return convert<int64_t>(value) & mask; });
      }
    }
    each([](T value) { return value; });
  });
}

template void load_elements(DType, const void*, int64_t, int64_t, float*);
template void load_elements(DType, const void*, int64_t, int64_t, double*);
template void load_elements(DType, const void*, int64_t, int64_t, int64_t*);
template void store_elements(const float*, int64_t, DType, void*, int64_t);
template void store_elements(const double*, int64_t, DType, void*, int64_t);
template void store_elements(const int64_t*, int64_t, DType, void*, int64_t);

}  // namespace onnxgrad
