// Reading, writing and multiplying strided tensors.
#include <algorithm>
#include <bit>
#include <cmath>

#include "stand_in.hpp"

namespace stand_in {
namespace {

size_t size_of(Type type) { return type == Type::Float ? 4 : type <= Type::Brain ? 2 : 1; }

uint16_t to_half(float x) {
  const int sign = std::signbit(x) ? 0x8000 : 0;
  if (!(std::abs(x) < 65520)) return sign | (std::isnan(x) ? 0x7E00 : 0x7C00);
  const int exponent = std::max(std::ilogb(x), -14);
  return sign | (((exponent + 14) << 10) + std::lrint(std::ldexp(std::abs(x), 10 - exponent)));
}

/// To nearest even, without the lowest bits.
uint32_t shortened(float x, int dropped) {
  const auto bits = std::bit_cast<uint32_t>(std::isnan(x) ? NAN : x);
  return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

template <class Visit>
void each_offset(const Strided& tensor, size_t axis, int64_t offset, const Visit& visit) {
  for (int64_t i = 0; i < tensor.shape[axis]; ++i, offset += tensor.strides[axis])
    axis + 1 == tensor.shape.size() ? visit(offset) : each_offset(tensor, axis + 1, offset, visit);
}

}  // namespace

void Strided::require(size_t alignment) const {
  int64_t span = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    REQUIRE(shape[axis] > 0 && strides[axis] >= 0);
    span += (shape[axis] - 1) * strides[axis];
  }
  require_memory(data, span * size_of(type), alignment);
}

std::vector<float> Strided::read(bool as_tf32) const {
  std::vector<float> values;
  each_offset(*this, 0, 0, [&](int64_t at) {
    if (type == Type::Float) {
      const float x = static_cast<float*>(data)[at];
      return values.push_back(as_tf32 ? std::bit_cast<float>(shortened(x, 13) << 13) : x);
    }
    const uint32_t bits =
        size_of(type) == 2 ? static_cast<uint16_t*>(data)[at] : static_cast<uint8_t*>(data)[at];
    values.push_back(type == Type::Brain  ? std::bit_cast<float>(bits << 16)
                     : type == Type::Half ? from_half(bits)
                     : type == Type::E5M2 ? from_half(bits << 8)
                     : (bits & 127) == 127
                         ? NAN
                         : 256 * from_half((bits & 128) << 8 | (bits & 127) << 7));
  });
  return values;
}

void Strided::write(const std::vector<float>& values) const {
  const float* next = values.data();
  each_offset(*this, 0, 0, [&](int64_t at) {
    if (type == Type::Float) {
      static_cast<float*>(data)[at] = *next++;
    } else {
      static_cast<uint16_t*>(data)[at] =
          type == Type::Half ? to_half(*next++) : shortened(*next++, 16);
    }
  });
}

Strided Strided::permuted(const std::vector<int>& order) const {
  Strided result{type, data, {}, {}};
  for (const int axis : order) {
    result.shape.push_back(shape[axis]);
    result.strides.push_back(strides[axis]);
  }
  return result;
}

void multiply(const float* __restrict a, const float* __restrict b, float* __restrict c,
              int64_t rows, int64_t depth, int64_t columns) {
  constexpr int64_t kDeep = 64;
  for (int64_t first = 0; first < depth; first += kDeep) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t k = first; k < std::min(first + kDeep, depth); ++k) {
        for (int64_t i = 0; i < columns; ++i)
          c[row * columns + i] += a[row * depth + k] * b[k * columns + i];
      }
    }
  }
}

}  // namespace stand_in
