// Arithmetic on shapes and strides.
#pragma once

#include <algorithm>
#include <bit>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "onnxgrad/tensor.hpp"

namespace onnxgrad {

using Axes = std::vector<int>;

constexpr int kMaxRank = 32;
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
constexpr int64_t kMaxElements = int64_t{1} << 20;  // Or valid inputs would look like a hang.
#else
constexpr int64_t kMaxElements = int64_t{1} << 40;
#endif

struct Division {
  int64_t quotient, rest;
};

/// Divides in 32 bits when both numbers fit, for index arithmetic in hot loops. Older x86 cores
/// take several times as long to divide 64 bits.
constexpr Division divide(int64_t number, int64_t divisor) {
  if (static_cast<uint64_t>(number | divisor) >> 32 != 0)
    return {number / divisor, number % divisor};
  const auto a = static_cast<uint32_t>(number), b = static_cast<uint32_t>(divisor);
  return {a / b, a % b};
}
constexpr int64_t ceil_div(int64_t a, int64_t b) { return divide(a + b - 1, b).quotient; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
/// The largest power of two that is at most `limit`, but at least 1.
constexpr int64_t power_of_two_below(int64_t limit) {
  return limit < 1 ? 1 : static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(limit)));
}

template <class Range, class T>
bool contains(const Range& range, const T& value) {
  return std::find(range.begin(), range.end(), value) != range.end();
}

/// `result[i] = items[order[i]]`.
template <class T>
std::vector<T> permuted(const std::vector<T>& items, const Axes& order) {
  std::vector<T> result;
  result.reserve(order.size());
  for (const int axis : order) result.push_back(items[axis]);
  return result;
}

int64_t element_count(std::span<const int64_t> shape);
/// Refuses negative sizes, and ranks and element counts over the limits.
void check_shape(const Shape& shape);
/// The axes `first`, ..., `last - 1`.
Axes axis_range(int first, int last);
Axes inverse(const Axes& order);
/// Counts a negative axis from the end, and refuses one that is out of range.
int normalize_axis(int64_t axis, int rank);
/// NumPy's broadcasting. The result is built in `a`, so a caller that moves it allocates nothing.
Shape broadcast_shapes(Shape a, const Shape& b);

Strides row_major(const Shape& shape);
/// Contiguous strides for the axis order `order`, which goes from outermost to innermost.
Strides dense_strides(const Shape& shape, const Axes& order);
/// The axes by decreasing stride. Those of size 1 or stride 0 keep their place.
Axes memory_order(const Shape& shape, const Strides& strides);
/// Equal on every axis longer than 1.
bool same_strides(const Shape& shape, const Strides& a, const Strides& b);
/// The strides of the same elements under another shape, if no copy is needed for that.
std::optional<Strides> reshape_strides(const Shape& shape, const Strides& strides,
                                       const Shape& target);

}  // namespace onnxgrad
