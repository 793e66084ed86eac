// Arithmetic on shapes and strides.
#include "core/shape.hpp"

#include <numeric>

#include "core/fail.hpp"

namespace onnxgrad {

int64_t element_count(std::span<const int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

void check_shape(const Shape& shape) {
  if (shape.size() > kMaxRank) fail("a rank of {} is over the limit of {}", shape.size(), kMaxRank);
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0) fail("the shape {} has a negative size", shape);
    if (size > kMaxElements / count) fail("the shape {} has more than 2^40 elements", shape);
    count *= std::max<int64_t>(size, 1);
  }
}

Axes axis_range(int first, int last) {
  Axes axes(std::max(last - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Axes inverse(const Axes& order) {
  Axes result(order.size());
  for (int i = 0; i < std::ssize(order); ++i) result[order[i]] = i;
  return result;
}

int normalize_axis(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) fail("axis {} is out of range for rank {}", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Shape broadcast_shapes(Shape a, const Shape& b) {
  const auto fit = [](int64_t left, int64_t right) {
    return left == right || left == 1 || right == 1;
  };
  const auto shared = static_cast<int64_t>(std::min(a.size(), b.size()));
  if (!std::equal(a.end() - shared, a.end(), b.end() - shared, fit)) {
    fail("the shapes {} and {} do not broadcast together", a, b);
  }
  std::transform(a.end() - shared, a.end(), b.end() - shared, a.end() - shared,
                 [](int64_t left, int64_t right) { return left == 1 ? right : left; });
  a.insert(a.begin(), b.begin(), b.end() - shared);
  return a;
}

Strides row_major(const Shape& shape) {
  Strides strides(shape.size(), 1);
  for (size_t i = shape.size(); i > 1; --i) strides[i - 2] = strides[i - 1] * shape[i - 1];
  return strides;
}

Strides dense_strides(const Shape& shape, const Axes& order) {
  Strides strides(order.size());
  int64_t stride = 1;
  for (size_t i = order.size(); i-- > 0;)
    strides[order[i]] = std::exchange(stride, stride * shape[order[i]]);
  return strides;
}

Axes memory_order(const Shape& shape, const Strides& strides) {
  Axes order = axis_range(0, static_cast<int>(shape.size()));
  const auto moves = [&](int axis) { return shape[axis] > 1 && strides[axis] != 0; };
  const auto rank_of = [&](int axis) { return std::pair(-std::abs(strides[axis]), axis); };
  for (auto place = order.begin(); place != order.end(); ++place) {
    for (auto later = place + 1; moves(*place) && later != order.end(); ++later) {
      if (moves(*later) && rank_of(*later) < rank_of(*place)) std::iter_swap(place, later);
    }
  }
  return order;
}

bool same_strides(const Shape& shape, const Strides& a, const Strides& b) {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && a[axis] != b[axis]) return false;
  }
  return true;
}

std::optional<Strides> reshape_strides(const Shape& shape, const Strides& strides,
                                       const Shape& target) {
  Strides result(target.size(), 0);
  if (element_count(shape) == 0) return result;
  // From the innermost axis out, each target axis is cut from a run of evenly spaced elements.
  size_t next = shape.size();
  int64_t run = 1;
  int64_t stride = 1;
  for (size_t axis = target.size(); axis-- > 0;) {
    while (run % target[axis] != 0) {
      --next;
      if (shape[next] == 1) continue;
      if (run == 1) stride = strides[next];
      if (strides[next] != stride * run) return std::nullopt;
      run *= shape[next];
    }
    result[axis] = stride;
    stride *= target[axis];
    run /= target[axis];
  }
  return result;
}

}  // namespace onnxgrad
