// Shape queries and data movement: Reshape, Transpose, Concat, Slice, Pad and their kin.
#include <numeric>

#include "onnx/lower/node.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

Integers required(Node& node, const char* name, size_t index) {
  const std::optional<Integers> values = node.integers(name, index);
  if (!values) fail("{} is missing", name);
  return *values;
}

/// Counts from the end if negative, and stays within bounds.
int64_t clamped(int64_t position, int64_t size, int64_t lowest, int64_t highest) {
  return std::max(std::min(position < 0 ? position + size : position, highest), lowest);
}

Value shape_of(Node& node) {
  const Shape& shape = node.input(0).shape();
  const int64_t rank = std::ssize(shape);
  const int64_t start = clamped(node.integer("start", 0), rank, 0, rank);
  const int64_t end = clamped(node.integer("end", rank), rank, start, rank);
  return node.constant({shape.begin() + start, shape.begin() + end});
}

Value reshape_node(Node& node) {
  const Value x = node.input(0);
  const Integers given = required(node, "shape", 1);
  const bool allows_zero = node.flag("allowzero");
  if (const std::optional<Shape> shape = node.rebatched_shape()) return reshape(x, *shape);
  Shape shape = given;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == 0 && !allows_zero) shape[axis] = x.size(axis);
  }
  if (const auto open = std::ranges::find(shape, -1); open != shape.end()) {
    *open = 1;
    check_shape(shape);
    const int64_t rest = element_count(shape);
    if (rest == 0 || x.size() % rest != 0) fail("cannot reshape {} to {}", x.shape(), given);
    *open = x.size() / rest;
  }
  return reshape(x, shape);
}

Value flatten(Node& node) {
  const Value x = node.input(0);
  const int64_t given = node.integer("axis", 1);
  const int axis = given == x.rank() ? x.rank() : normalize_axis(given, x.rank());
  const std::span<const int64_t> shape = x.shape();
  return reshape(x, node.rebatched_shape().value_or(Shape{element_count(shape.first(axis)),
                                                          element_count(shape.subspan(axis))}));
}

Value squeeze_node(Node& node) {
  Value x = node.input(0);
  const Integers given = node.integers("axes", 1).value_or(Integers());
  for (int axis = x.rank(); given.empty() && axis-- > 0;) {
    if (x.size(axis) == 1) x = squeeze(x, axis);
  }
  const Axes axes = normalize_axes(given, x.rank());
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) x = squeeze(x, *axis);
  return x;
}

Value unsqueeze_node(Node& node) {
  Value x = node.input(0);
  const Integers given = required(node, "axes", 1);
  for (const int axis : normalize_axes(given, x.rank() + static_cast<int>(given.size()))) {
    x = unsqueeze(x, axis);
  }
  return x;
}

Value transpose_node(Node& node) {
  const Value x = node.input(0);
  Axes order = axis_range(0, x.rank());
  std::ranges::reverse(order);
  if (const std::optional<Integers> given = node.integers("perm")) {
    order.clear();
    for (const int64_t axis : *given) order.push_back(normalize_axis(axis, x.rank()));
  }
  return transpose(x, order);
}

Value concatenate(Node& node) {
  Values pieces = node.all_inputs();
  const int axis = node.axis("axis", node.opset() < 4 ? std::optional<int64_t>(1) : std::nullopt,
                             pieces[0].rank());
  // When the batch size is changed, a piece made for one sample, such as a class token, is
  // broadcast over the batch.
  for (size_t i = 0; i < pieces.size(); ++i) {
    const std::optional<int> samples = node.batch_axis(i);
    for (Value& piece : pieces) {
      if (!samples || *samples == axis || piece.rank() != pieces[i].rank()) continue;
      Shape shape = piece.shape();
      shape[*samples] = pieces[i].size(*samples);
      piece = broadcast_to(piece, shape);
    }
  }
  return concat(pieces, axis);
}

Values split(Node& node) {
  const Value x = node.input(0);
  const int axis = node.axis("axis", 0, x.rank());
  const int64_t count = std::ssize(node.proto().outputs);
  const int64_t size = x.size(axis);
  Integers sizes = node.integers("split", 1).value_or(Integers());
  if (node.integer("num_outputs", count) != count) fail("num_outputs is not its {} outputs", count);
  if (sizes.empty()) {
    const int64_t each = ceil_div(size, count);
    for (int64_t i = 0; i < count; ++i)
      sizes.push_back(std::clamp<int64_t>(size - i * each, 0, each));
  }
  const auto fits = [&](int64_t length) { return length >= 0 && length <= size; };
  if (std::ssize(sizes) != count || !std::ranges::all_of(sizes, fits) ||
      std::reduce(sizes.begin(), sizes.end()) != size) {
    fail("cannot split axis {} of {} into {} parts of {}", axis, x.shape(), count, sizes);
  }
  Values pieces;
  int64_t start = 0;
  for (const int64_t length : sizes)
    pieces.push_back(slice(x, axis, std::exchange(start, start + length), length));
  return pieces;
}

Value slice_node(Node& node) {
  Value x = node.input(0);
  const Integers starts = required(node, "starts", 1);
  const Integers ends = required(node, "ends", 2);
  Integers all(starts.size());
  std::iota(all.begin(), all.end(), 0);
  const Integers axes = node.integers("axes", 3).value_or(all);
  const Integers steps = node.integers("steps", 4).value_or(Integers(starts.size(), 1));
  if (ends.size() != starts.size() || axes.size() != starts.size() ||
      steps.size() != starts.size()) {
    fail("starts {}, ends {}, axes {} and steps {} must be equally long", starts, ends, axes,
         steps);
  }
  normalize_axes(axes, x.rank());
  for (size_t i = 0; i < starts.size(); ++i) {
    const int axis = normalize_axis(axes[i], x.rank());
    const int64_t size = x.size(axis);
    const int64_t step = std::clamp(steps[i], -kMaxElements, kMaxElements);
    if (step == 0) fail("a step is 0");
    const int64_t highest = step > 0 ? size : size - 1;
    const int64_t start = clamped(starts[i], size, 0, highest);
    const int64_t distance = step > 0 ? clamped(ends[i], size, 0, highest) - start
                                      : start - clamped(ends[i], size, -1, highest);
    x = slice(x, axis, start, size > 0 && distance > 0 ? ceil_div(distance, std::abs(step)) : 0,
              step);
  }
  return x;
}

Value expand(Node& node) {
  const Shape shape = node.known_integers(1);
  check_shape(shape);
  return broadcast_to(node.input(0), broadcast_shapes(node.input(0).shape(), shape));
}

Value tile(Node& node) {
  Value x = node.input(0);
  const Integers repeats = node.known_integers(1);
  check_shape(repeats);
  if (std::ssize(repeats) != x.rank())
    fail("the repeats {} do not fit the shape {}", repeats, x.shape());
  for (int axis = 0; axis < x.rank(); ++axis) {
    Shape shape = x.shape();
    Shape repeated = shape;
    repeated.insert(repeated.begin() + axis, repeats[axis]);
    x = broadcast_to(unsqueeze(x, axis), repeated);
    shape[axis] *= repeats[axis];
    x = reshape(x, shape);
  }
  return x;
}

enum PadMode : uint8_t { Constant, Reflect, Edge, Wrap };

/// Pads one axis in reflect, edge or wrap mode, as a gather.
Value pad_by_index(Value x, int axis, int64_t before, int64_t after, size_t mode) {
  const auto size = static_cast<double>(x.size(axis));
  if (size == 0) fail("an empty axis has nothing to pad with");
  Value place = iota(x.graph(), {before + x.size(axis) + after}) - static_cast<double>(before);
  if (mode == Edge || size == 1) return gather(x, clamp(place, 0, size - 1), axis);
  const double period = mode == Wrap ? size : 2 * size - 2;
  place = (place % period + period) % period;
  return gather(x, select(place < size, place, period - place), axis);
}

Value pad_node(Node& node) {
  Value x = node.input(0);
  const size_t mode = node.choice("mode", {"constant", "reflect", "edge", "wrap"});
  const Integers pads = required(node, node.opset() < 2 ? "paddings" : "pads", 1);
  Integers axes(x.rank());
  std::iota(axes.begin(), axes.end(), 0);
  if (node.optional(3)) axes = node.known_integers(3);
  if (pads.size() != 2 * axes.size())
    fail("the pads {} must be two for each of {} axes", pads, axes.size());
  Integers before(x.rank(), 0);
  Integers after = before;
  for (size_t i = 0; i < axes.size(); ++i) {
    before[normalize_axis(axes[i], x.rank())] = pads[i];
    after[normalize_axis(axes[i], x.rank())] = pads[i + axes.size()];
  }
  Value fill = scalar(x.graph(), x.dtype(), node.number("value", 0));
  if (node.optional(2) && node.input(2).size() > 0) fill = node.input(2);
  if (mode == Constant) return pad(x, before, after, fill);
  // Negative pads crop first, so that the padding repeats only what remains.
  const auto crops = [](Integers amounts) {
    for (int64_t& amount : amounts) amount = std::min<int64_t>(amount, 0);
    return amounts;
  };
  x = pad(x, crops(before), crops(after), fill);
  for (int axis = 0; axis < x.rank(); ++axis) {
    const int64_t first = std::clamp<int64_t>(before[axis], 0, kMaxElements);
    const int64_t last = std::clamp<int64_t>(after[axis], 0, kMaxElements);
    if (first + last == 0) continue;
    // Images are stored channels-last, so gather in that order to copy whole pixels.
    x = axis > 1 ? move_axis(pad_by_index(move_axis(x, 1, -1), axis - 1, first, last, mode), -1, 1)
                 : pad_by_index(x, axis, first, last, mode);
  }
  return x;
}

Value center_crop_pad(Node& node) {
  Value x = node.input(0);
  const Shape sizes = node.known_integers(1);
  check_shape(sizes);
  const std::optional<Integers> axes = node.integers("axes");
  if (sizes.size() != (axes ? axes->size() : x.shape().size()))
    fail("the shape {} does not have a size for each axis", sizes);
  for (int i = 0; i < std::ssize(sizes); ++i) {
    const int axis = axes ? normalize_axis((*axes)[i], x.rank()) : i;
    const int64_t gain = sizes[i] - x.size(axis);
    x = pad_axis(x, axis, gain / 2, gain - gain / 2);
  }
  return x;
}

int64_t block_size(Node& node, Value x) {
  const int64_t block = node.integer("blocksize");
  if (x.rank() != 4 || block < 1 || block > 1 << 16)
    fail("blocksize {} does not fit the shape {}", block, x.shape());
  return block;
}

Value depth_to_space(Node& node) {
  const Value x = node.input(0);
  const int64_t block = block_size(node, x);
  const auto [n, c, h, w] =
      std::array{x.size(0), x.size(1) / (block * block), x.size(2), x.size(3)};
  const Value blocks = node.choice("mode", {"DCR", "CRD"}) == 0
                           ? transpose(reshape(x, {n, block, block, c, h, w}), {0, 3, 4, 1, 5, 2})
                           : transpose(reshape(x, {n, c, block, block, h, w}), {0, 1, 4, 2, 5, 3});
  return reshape(blocks, {n, c, h * block, w * block});
}

Value space_to_depth(Node& node) {
  const Value x = node.input(0);
  const int64_t block = block_size(node, x);
  const auto [n, c, h, w] = std::array{x.size(0), x.size(1), x.size(2) / block, x.size(3) / block};
  const Axes order =
      node.choice("mode", {"DCR", "CRD"}) == 0 ? Axes{0, 3, 5, 1, 2, 4} : Axes{0, 1, 3, 5, 2, 4};
  return reshape(transpose(reshape(x, {n, c, h, block, w, block}), order),
                 {n, c * block * block, h, w});
}

}  // namespace

void add_shapes(Registry& registry) {
  registry.add("Identity", "m", [](Node& node) { return node.input(0); });
  registry.add("Shape", "s", shape_of);
  registry.add("Size", "s",
               [](Node& node) { return reshape(node.constant({node.input(0).size()}), {}); });
  registry.add("Reshape", "ms", reshape_node);
  registry.add("Flatten", "m", flatten);
  registry.add("Squeeze", "ms", squeeze_node);
  registry.add("Unsqueeze", "ms", unsqueeze_node);
  registry.add("Transpose", "m", transpose_node);
  registry.add("Concat", "m", concatenate);
  registry.add("Split", "ms", split);
  registry.add("Slice", "ms", slice_node);
  registry.add("Expand", "ds", expand);
  registry.add("Tile", "ds", tile);
  registry.add("Pad", "ds", pad_node);
  registry.add("CenterCropPad", "ds", center_crop_pad);
  registry.add("DepthToSpace", "d", depth_to_space);
  registry.add("SpaceToDepth", "d", space_to_depth);
}

}  // namespace onnxgrad::onnx
