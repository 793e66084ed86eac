// Gather, scatter and their checks.
#include "graph/builders/indexing.hpp"

#include "core/fail.hpp"
#include "graph/builders/elementwise.hpp"
#include "graph/builders/reductions.hpp"
#include "graph/builders/views.hpp"

namespace onnxgrad::ir {
namespace {

Shape gathered_shape(Value data, Value indices, int axis) {
  Shape shape = data.shape();
  shape.insert(shape.erase(shape.begin() + axis), indices.shape().begin(), indices.shape().end());
  return shape;
}

}  // namespace

void check_within(Value x, double lowest, double highest, const std::string& message) {
  Graph& graph = x.graph();
  if (x.size() == 0) return;
  x = unbroadcast(x);
  if (graph.is_fixed(x)) {
    for (const double element : graph.known(x).to_vector<double>()) {
      if (!(element >= lowest && element <= highest)) fail(fmt::runtime(message), element);
    }
    return;
  }
  graph.add(Op::Check, {x}, {}, Bounds{lowest, highest, message});
}

Value checked_indices(Value indices, int64_t size) {
  if (!is_integer(indices.dtype())) fail("indices must be integers, but are {}", indices.dtype());
  const auto length = static_cast<double>(size);
  check_within(indices, -length, length - 1,
               fmt::format("index {{}} is out of range for an axis of size {}", size));
  if (const std::optional<double> index = uniform_value(indices)) {
    return full(indices.graph(), {DType::Int64, indices.shape()},
                *index < 0 ? *index + length : *index);
  }
  indices = cast(indices, DType::Int64);
  return select(indices < 0, indices + length, indices);
}

Value gather(Value data, Value indices, int axis) {
  const Shape shape = gathered_shape(data, indices, axis);
  if (data.size() == 0) return full(data.graph(), {data.dtype(), shape}, 0);
  if (const std::optional<double> index = uniform_value(indices)) {
    const Value one = slice(data, axis, static_cast<int64_t>(*index), 1);
    Shape single = shape;
    std::fill_n(single.begin() + axis, indices.rank(), 1);
    return broadcast_to(reshape(one, single), shape);
  }
  // A few rows of a transposed table, such as a tied embedding, are not worth a copy of all.
  if (data.rank() == 2 && axis == 0 && data.node().op == Op::Transpose &&
      8 * indices.size() < data.size(0))
    return move_axis(gather(data.operand(0), indices, 1), 0, -1);
  return data.graph().add(Op::Gather, {data, indices}, {{data.dtype(), shape}}, Along{axis});
}

Value scatter(Value base, Value indices, Value updates, int axis, Combiner combiner) {
  const Shape shape = gathered_shape(base, indices, axis);
  if (updates.type() != Type{base.dtype(), shape}) {
    fail("the updates must be {} {}, but are {} {}", base.dtype(), shape, updates.dtype(),
         updates.shape());
  }
  if (updates.size() == 0) return base;
  // Many small updates would be lost if each sum were rounded to bf16/fp16.
  const Value result =
      base.graph().add(Op::Scatter, {widen(base), indices, widen(updates)},
                       {{wide(base.dtype()), base.shape()}}, Along{axis, combiner});
  return cast(result, base.dtype());
}

Table table_along(Value data, Value indices, int axis) {
  if (indices.rank() != data.rank()) {
    fail("the indices {} must have the rank of the data {}", indices.shape(), data.shape());
  }
  for (int other = 0; other < data.rank(); ++other) {
    if (other != axis && indices.size(other) > data.size(other))
      fail("the indices {} are larger than the data {}", indices.shape(), data.shape());
  }
  const Value distinct = unbroadcast(indices);
  const auto only_repeat = [&](int along) {
    return distinct.size(along) == 1 && indices.size(along) == data.size(along);
  };
  int first = 0, end = data.rank();
  while (first < axis && only_repeat(first)) ++first;
  while (end > axis + 1 && only_repeat(end - 1)) --end;
  const auto joined = [&](Value x) {
    return Shape(x.shape().begin() + first, x.shape().begin() + end);
  };
  indices = broadcast_to(reshape(distinct, joined(distinct)), joined(indices));
  const Strides strides = row_major(joined(data));
  Value positions = indices * static_cast<double>(strides[axis - first]);
  for (int other = end - first; other-- > 0;) {
    if (other != axis - first)
      positions = positions + iota_along(indices, other) * static_cast<double>(strides[other]);
  }
  return {join_axes(data, first, end - first), positions, first};
}

Value gather_along(Value data, Value indices, int axis) {
  return table_along(data, indices, axis).picked();
}

}  // namespace onnxgrad::ir
