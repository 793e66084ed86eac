// Builders that combine elements along axes.
#pragma once

#include "graph/builders/elementwise.hpp"

namespace onnxgrad::ir {

/// The result of combining no elements.
double neutral_element(Combiner combiner, DType dtype);

/// The reduced axes stay, with size 1.
Value reduce(Combiner combiner, Value x, const Axes& axes);
inline Value sum(Value x, const Axes& axes) { return reduce(Combiner::Sum, x, axes); }
Value mean(Value x, const Axes& axes);
/// The sum of all elements, as a scalar.
Value sum_all(Value x);
/// Undoes a broadcast from `shape`, which has the rank of `x`.
Value sum_to(Value x, const Shape& shape);
Value log_sum_exp(Value x, const Axes& axes);
/// A prefix scan along `axis`, or a suffix scan if `reverse`.
Value cumulative(Value x, int axis, Value (*combine)(Operand, Operand), double neutral,
                 bool reverse = false, bool exclusive = false);
/// The position of the first (or last) maximum or minimum. NaN counts as the extreme.
Value arg_reduce(Combiner combiner, Value x, int axis, bool last = false);

/// The axes where `reduced` differs from `shape`.
Axes reduced_axes(const Shape& shape, const Shape& reduced);
/// How many elements go into each result.
double reduced_count(Value x, const Axes& axes);
/// Removes axes of size 1.
Value drop_axes(Value x, const Axes& axes);

}  // namespace onnxgrad::ir
