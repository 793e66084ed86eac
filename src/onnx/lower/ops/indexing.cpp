// Operators that read, write or list elements by index.
#include "graph/builders/boxes.hpp"
#include "onnx/lower/node.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

size_t reduction_of(Node& node) {
  return node.choice("reduction", {"none", "add", "mul", "max", "min", "mean"});
}

/// Scatters the updates (input 2) into input 0 at `places`, with the node's reduction.
Value scattered(Node& node, const Table& places) {
  const Value table = places.rows;
  constexpr std::array kCombiners{Combiner::Replace, Combiner::Sum, Combiner::Product,
                                  Combiner::Max,     Combiner::Min, Combiner::Sum};
  const size_t reduction = reduction_of(node);
  const Value updates = node.input(2);
  Value result = places.with(table, updates, kCombiners[reduction]);
  if (reduction + 1 == kCombiners.size()) {
    const Value count = places.with(full_like(table, 1), full_like(updates, 1), Combiner::Sum);
    // Integers round down.
    result = (is_float(table.dtype()) ? result : result - (result % count + count) % count) / count;
  }
  return reshape(result, node.input(0).shape());
}

Value gather_slices(Node& node) {
  const Value data = node.input(0);
  const int axis = node.axis("axis", 0, data.rank());
  const Value indices = checked_indices(node.input(1), data.size(axis));
  const Value rows = gather(data, indices, axis);
  const std::optional<int64_t> padding = node.lowering().padding_row(node.proto().inputs[0]);
  if (!padding || axis != 0) return rows;
  return select(unsqueeze(equal(indices, *padding), -1), stop_gradient(rows), rows);
}

Table indexed_elements(Node& node) {
  const Value data = node.input(0);
  const int axis = node.axis("axis", 0, data.rank());
  return table_along(data, checked_indices(with_known_repeats(node.input(1)), data.size(axis)),
                     axis);
}

Value gather_elements(Node& node) { return indexed_elements(node).picked(); }

Value scatter_elements(Node& node) { return scattered(node, indexed_elements(node)); }

/// Component `number` of the index tuples along the last axis. If the tuples were concatenated, it
/// takes the original piece, where a broadcast may still be visible.
Value coordinate_of(Value indices, int64_t number) {
  const int last = indices.rank() - 1;
  if (indices.node().op == Op::Assemble) {
    int index = 0;
    for (const Region& region : indices.node().get<Regions>()) {
      const Value piece = indices.operand(++index);
      if (region.starts[last] == number && piece.size(last) == 1 &&
          piece.size() * indices.size(last) == indices.size() &&
          std::ranges::count(region.steps, 1) == indices.rank())
        return with_known_repeats(squeeze(piece, last));
    }
  }
  return with_known_repeats(pick(indices, last, number));
}

/// A zero for each index tuple of input 1.
Value no_positions(Node& node) {
  const Shape& shape = node.input(1).shape();
  return full(node.graph(), {DType::Int64, {shape.begin(), shape.end() - 1}}, 0);
}

/// The coordinates that input 1 selects: one tensor for each indexed leading axis of input 0.
Values coordinates_of(Node& node, int64_t batch_axes) {
  const Value data = node.input(0), indices = node.input(1);
  if (indices.rank() < 1 || batch_axes < 0 || batch_axes >= indices.rank() ||
      batch_axes + indices.size(-1) > data.rank() ||
      !std::equal(data.shape().begin(), data.shape().begin() + batch_axes,
                  indices.shape().begin())) {
    fail("the indices {} do not fit the data {}", indices.shape(), data.shape());
  }
  const Value none = no_positions(node);
  Values coordinates;
  for (int axis = 0; axis < batch_axes + indices.size(-1); ++axis) {
    coordinates.push_back(
        axis < batch_axes
            ? broadcast_to(iota_along(none, axis), none.shape())
            : checked_indices(coordinate_of(indices, axis - batch_axes), data.size(axis)));
  }
  return coordinates;
}

Table table_of(Node& node, const Values& coordinates) {
  const Value data = node.input(0);
  const auto joined = static_cast<int>(coordinates.size());
  Value positions = no_positions(node);
  for (int axis = 0; axis < joined; ++axis)
    positions = positions * static_cast<double>(data.size(axis)) + coordinates[axis];
  Shape shape(data.shape().begin() + joined, data.shape().end());
  shape.insert(shape.begin(), element_count(std::span(data.shape()).first(joined)));
  return {reshape(data, shape), positions};
}

/// The shape of the elements that the coordinates select.
Shape picked_shape(Value data, const Values& coordinates) {
  Shape shape = coordinates[0].shape();
  shape.insert(shape.end(), data.shape().begin() + std::ssize(coordinates), data.shape().end());
  return shape;
}

Value gather_nd(Node& node) {
  const Value data = node.input(0);
  const Values coordinates = coordinates_of(node, node.integer("batch_dims", 0));
  if (const std::optional<ir::Box> box = box_of(data, coordinates))
    return reshape(slice(data, box->region, box->shape), picked_shape(data, coordinates));
  return table_of(node, coordinates).picked();
}

Value scatter_nd(Node& node) {
  // A scatter works in place, while writing a slice (a box) copies the whole tensor. One scatter
  // index costs about as much as copying this many elements.
  constexpr int64_t kElements = 16;
  const Value data = node.input(0), updates = node.input(2);
  const Values coordinates = coordinates_of(node, 0);
  const std::optional<ir::Box> box = box_of(data, coordinates);
  if (box && reduction_of(node) == 0 && coordinates[0].size() * kElements >= data.size() &&
      updates.type() == Type{data.dtype(), picked_shape(data, coordinates)}) {
    if (const Value result = with_box(data, *box, reshape(updates, box->shape))) return result;
  }
  return scattered(node, table_of(node, coordinates));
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
  const Table table = table_along(cache, broadcast_to(place, shape), axis);
  return reshape(table.with(table.rows, update, Combiner::Replace), cache.shape());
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
