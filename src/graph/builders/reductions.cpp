// Reductions, and what is defined by them.
#include "graph/builders/reductions.hpp"

#include <cmath>
#include <limits>

#include "graph/builders/elementwise.hpp"
#include "graph/builders/views.hpp"

namespace onnxgrad::ir {

double neutral_element(Combiner combiner, DType dtype) {
  if (combiner == Combiner::Sum) return 0;
  if (combiner == Combiner::Product) return 1;
  if (dtype == DType::Bool) return combiner == Combiner::Min ? 1 : 0;
  // Infinities saturate to the ends of an integer type.
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  return combiner == Combiner::Max ? -kInfinity : kInfinity;
}

Value reduce(Combiner combiner, Value x, const Axes& axes) {
  Type type = x.type();
  for (const int axis : axes) type.shape[axis] = 1;
  if (type.shape == x.shape()) return x;
  if (x.size() == 0) return full(x.graph(), type, neutral_element(combiner, x.dtype()));
  return x.graph().add(Op::Reduce, {x}, {type}, combiner);
}

Value mean(Value x, const Axes& axes) {
  return cast(sum(widen(x), axes) / reduced_count(x, axes), x.dtype());
}

Value sum_all(Value x) { return reshape(sum(x, axis_range(0, x.rank())), {}); }

Value sum_to(Value x, const Shape& shape) { return sum(x, reduced_axes(x.shape(), shape)); }

Value log_sum_exp(Value x, const Axes& axes) {
  const Value largest = stop_gradient(reduce(Combiner::Max, x, axes));
  const Value shift = select(abs(largest) < std::numeric_limits<double>::infinity(), largest, 0);
  // The largest terms are exactly 1. Summing them separately keeps the small terms from being lost
  // to rounding.
  const Value ones = cast(equal(x, shift), x.dtype());
  return log1p(sum(exp(x - shift) - ones, axes) + (sum(ones, axes) - 1)) + shift;
}

// A Hillis-Steele scan: log2(n) rounds, each of which shifts twice as far.
Value cumulative(Value x, int axis, Value (*combine)(Operand, Operand), double neutral,
                 bool reverse, bool exclusive) {
  const auto shifted = [&](int64_t distance) {
    return pad_axis(x, axis, reverse ? -distance : distance, reverse ? distance : -distance,
                    neutral);
  };
  if (exclusive && x.size(axis) > 0) x = shifted(1);
  for (int64_t distance = 1; distance < x.size(axis); distance *= 2)
    x = combine(x, shifted(distance));
  return x;
}

Value arg_reduce(Combiner combiner, Value x, int axis, bool last) {
  Value hit = equal(x, reduce(combiner, x, {axis}));
  if (is_float(x.dtype())) hit = logical_or(hit, is_nan(x));
  const double miss = last ? -1 : static_cast<double>(x.size(axis));
  return reduce(last ? Combiner::Max : Combiner::Min, select(hit, iota_along(x, axis), miss),
                {axis});
}

Axes reduced_axes(const Shape& shape, const Shape& reduced) {
  Axes axes;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] != reduced[axis]) axes.push_back(axis);
  }
  return axes;
}

double reduced_count(Value x, const Axes& axes) {
  return static_cast<double>(element_count(permuted(x.shape(), axes)));
}

Value drop_axes(Value x, const Axes& axes) {
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (!contains(axes, axis)) shape.push_back(x.size(axis));
  }
  return reshape(x, shape);
}

}  // namespace onnxgrad::ir
