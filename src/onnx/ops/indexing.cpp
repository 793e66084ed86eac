// Operators that read, write or list elements by index.
#include "onnx/node.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

/// `places` are in input 0.
Value scattered(Node& node, const Table& places) {
  const auto [table, positions] = places;
  constexpr std::array kCombiners{Combiner::Replace, Combiner::Sum, Combiner::Product,
                                  Combiner::Max,     Combiner::Min, Combiner::Sum};
  const size_t reduction = node.choice("reduction", {"none", "add", "mul", "max", "min", "mean"});
  const Value updates = node.input(2);
  Value result = scatter(table, positions, updates, 0, kCombiners[reduction]);
  if (reduction + 1 == kCombiners.size()) {
    const Value count =
        scatter(full_like(table, 1), positions, full_like(updates, 1), 0, Combiner::Sum);
    // Integers round down.
    result = (is_float(table.dtype()) ? result : result - (result % count + count) % count) / count;
  }
  return reshape(result, node.input(0).shape());
}

Value gather_slices(Node& node) {
  const Value data = node.input(0);
  const int axis = node.axis("axis", 0, data.rank());
  return gather(data, checked_indices(node.input(1), data.size(axis)), axis);
}

/// An exporter may have folded the Expand that repeats each index along the last axes.
Value with_known_repeats(Value indices) {
  if (indices.node().op != Op::Constant || indices.size() == 0 || indices.dtype() != DType::Int64)
    return indices;
  const Tensor all = indices.graph().known(indices);
  const auto* const elements = all.data<int64_t>();
  Value distinct = indices;
  int64_t run = 1;
  for (int axis = indices.rank(); axis-- > 0;) {
    run *= indices.size(axis);
    for (const int64_t* row = elements; row != elements + all.size(); row += run) {
      if (!std::equal(row + 1, row + run, row)) return broadcast_to(distinct, indices.shape());
    }
    distinct = slice(distinct, axis, 0, 1);
  }
  return broadcast_to(distinct, indices.shape());
}

Table indexed_elements(Node& node) {
  const Value data = node.input(0);
  const int axis = node.axis("axis", 0, data.rank());
  return table_along(data, checked_indices(with_known_repeats(node.input(1)), data.size(axis)),
                     axis);
}

Value gather_elements(Node& node) {
  const auto [rows, positions] = indexed_elements(node);
  return gather(rows, positions, 0);
}

Value scatter_elements(Node& node) { return scattered(node, indexed_elements(node)); }

Table joined_indices(Value data, Value indices, int64_t batch_axes) {
  if (indices.rank() < 1 || batch_axes < 0 || batch_axes >= indices.rank() ||
      batch_axes + indices.size(-1) > data.rank() ||
      !std::equal(data.shape().begin(), data.shape().begin() + batch_axes,
                  indices.shape().begin())) {
    fail("the indices {} do not fit the data {}", indices.shape(), data.shape());
  }
  const auto joined = static_cast<int>(batch_axes + indices.size(-1));
  Value positions =
      full(data.graph(), {DType::Int64, {indices.shape().begin(), indices.shape().end() - 1}}, 0);
  for (int axis = 0; axis < joined; ++axis) {
    const Value own = axis < batch_axes
                          ? iota_along(positions, axis)
                          : checked_indices(pick(indices, -1, axis - batch_axes), data.size(axis));
    positions = positions * static_cast<double>(data.size(axis)) + own;
  }
  Shape shape(data.shape().begin() + joined, data.shape().end());
  shape.insert(shape.begin(), element_count(std::span(data.shape()).first(joined)));
  return {reshape(data, shape), positions};
}

Value gather_nd(Node& node) {
  const auto [data, positions] =
      joined_indices(node.input(0), node.input(1), node.integer("batch_dims", 0));
  return gather(data, positions, 0);
}

Value scatter_nd(Node& node) {
  return scattered(node, joined_indices(node.input(0), node.input(1), 0));
}

Value non_zero(Node& node) {
  const Value x = node.input(0);
  const Value positions = true_positions(cast(x, DType::Bool));
  if (x.rank() == 0) return full(x.graph(), {DType::Int64, {0, positions.size()}}, 0);
  const Value strides = unsqueeze(node.constant(row_major(x.shape())), 1);
  return positions / strides % unsqueeze(node.constant(x.shape()), 1);
}

Value compress(Node& node) {
  const bool has_axis = node.proto().find("axis") != nullptr;
  const Value data = has_axis ? node.input(0) : flat(node.input(0));
  const int axis = node.axis("axis", 0, data.rank());
  return gather(data,
                checked_indices(true_positions(cast(node.input(1), DType::Bool)), data.size(axis)),
                axis);
}

Value one_hot(Node& node) {
  const Value values = node.input(2);
  if (values.shape() != Shape{2})
    fail("values must have the shape [2], but has {}", values.shape());
  const double depth = std::trunc(node.known_number(1));
  if (!(depth >= 1 && depth <= static_cast<double>(kMaxElements))) {
    fail("depth is {}, but must be at least 1", depth);
  }
  const Value given = node.input(0);
  if (given.dtype() == DType::Bool) fail("the indices must be numbers, but are bool");
  Value indices = cast(is_float(given.dtype()) ? select(is_nan(given), depth, widen(given)) : given,
                       DType::Int64);
  // An unsigned index that turns negative here is far out of range.
  if (node.opset() >= 11 && !is_unsigned(given.dtype()))
    indices = select(indices < 0, indices + depth, indices);
  const int axis = node.axis("axis", -1, indices.rank() + 1);
  Shape classes(indices.rank() + 1, 1);
  classes[axis] = static_cast<int64_t>(depth);
  return select(equal(unsqueeze(indices, axis), iota(node.graph(), classes)), pick(values, 0, 1),
                pick(values, 0, 0));
}

Value triangle(Node& node) {
  const Value x = node.input(0);
  const Value offset =
      node.optional(1) ? reshape(node.input(1), {}) : scalar(x.graph(), DType::Int64, 0);
  const Value diagonal = iota_along(x, -1) - iota_along(x, -2);
  return select(node.flag("upper", true) ? diagonal >= offset : diagonal <= offset, x, 0);
}

Value reverse_sequences(Node& node) {
  const Value x = node.input(0);
  const int batch = node.axis("batch_axis", 1, x.rank()),
            time = node.axis("time_axis", 0, x.rank());
  if (batch == time) fail("batch_axis and time_axis are both {}", time);
  const Value lengths = node.shaped(1, {x.size(batch)});
  check_within(lengths, 0, static_cast<double>(x.size(time)),
               fmt::format("a length of {{}} is out of range for {} steps", x.size(time)));
  const Value length = gather(cast(lengths, DType::Int64), iota_along(x, batch), 0);
  const Value step = iota_along(x, time);
  return gather_along(x, broadcast_to(select(step < length, length - 1 - step, step), x.shape()),
                      time);
}

Value write_to_cache(Node& node) {
  const Value cache = node.input(0);
  const int axis = node.axis("axis", -2, cache.rank());
  const int64_t room = cache.size(axis), count = node.input(1).size(axis);
  Shape shape = cache.shape();
  shape[axis] = std::min(count, room);
  const Value update = node.shaped(1, shape);
  const bool wraps = node.choice("mode", {"linear", "circular"}) == 1;
  Value place = iota_along(update, axis);
  if (node.optional(2)) {
    const Value starts = node.shaped(2, {cache.size(0)});
    check_within(starts, 0, wraps ? INFINITY : static_cast<double>(room - count),
                 "the write index {} is out of range");
    place = (place + gather(starts, iota_along(update, 0), 0)) % room;
  }
  const auto [rows, positions] = table_along(cache, broadcast_to(place, shape), axis);
  return reshape(scatter(rows, positions, update, 0, Combiner::Replace), cache.shape());
}

}  // namespace

void add_indexing(Registry& registry) {
  registry.add("ReverseSequence", "ds", reverse_sequences);
  registry.add("TensorScatter", "dds", write_to_cache);
  registry.add("Gather", "ws", gather_slices);
  registry.add("GatherElements", "ds", gather_elements);
  registry.add("GatherND", "ds", gather_nd);
  registry.add("Scatter", "dsd", scatter_elements);
  registry.add("ScatterElements", "dsd", scatter_elements);
  registry.add("ScatterND", "dsd", scatter_nd);
  registry.add("NonZero", "s", non_zero);
  registry.add("Compress", "ds", compress);
  registry.add("OneHot", "s", one_hot);
  registry.add("Trilu", "ds", triangle);
}

}  // namespace onnxgrad::onnx
