// Builders that rearrange elements without computing.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

Value reshape(Value x, const Shape& shape);
Value transpose(Value x, const Axes& order);
/// Moves one axis to another place. Either may count from the end.
Value move_axis(Value x, int from, int to);
/// Swaps the last two axes.
inline Value transpose_matrix(Value x) { return move_axis(x, -1, -2); }
Value unsqueeze(Value x, int axis);
Value squeeze(Value x, int axis);
/// Puts axes of size 1 in front, up to `rank`.
Value with_rank(Value x, int rank);
Value broadcast_to(Value x, const Shape& shape);
/// What `x` is a broadcast of, or else `x`.
Value unbroadcast(Value x);
Value stop_gradient(Value x);
/// An identity on `x`, whose gradient goes to `receiver` instead (a straight-through estimator).
Value pass_gradient(Value x, Value receiver);
/// An identity on `x`, whose gradient loss scaling tracks under `name`.
Value proxy(Value x, const std::string& name);

/// The region that starts at the origin and has step 1 on every axis.
Region whole_region(int rank);
Value slice(Value x, const Region& region, const Shape& shape);
Value slice(Value x, int axis, int64_t start, int64_t count, int64_t step = 1);
/// Position `index` of `axis`, without that axis.
inline Value pick(Value x, int axis, int64_t index) {
  return squeeze(slice(x, axis, index, 1), axis);
}
Value flip(Value x, int axis);

/// Puts each piece in its region, and the scalar `fill` everywhere else.
Value assemble(const Shape& shape, Value fill, const Values& pieces, const Regions& regions);
Value concat(const Values& pieces, int axis);
/// Joins along a new axis.
Value stack(const Values& pieces, int axis);
/// A negative amount crops.
Value pad(Value x, const std::vector<int64_t>& before, const std::vector<int64_t>& after,
          Value fill);
Value pad_axis(Value x, int axis, int64_t before, int64_t after, double fill = 0);
/// Repeats each position of `axis` that many times, like numpy.repeat.
Value repeat_each(Value x, int axis, int64_t times);
/// Splits `axis` of size n into [count, n / count].
Value split_axis(Value x, int axis, int64_t count);
/// Flattens `count` axes, from `first` on, into one.
Value join_axes(Value x, int first, int count = 2);
inline Value flat(Value x) { return reshape(x, {x.size()}); }

}  // namespace onnxgrad::ir
