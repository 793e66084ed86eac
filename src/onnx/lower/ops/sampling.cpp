// Operators that sample an image at coordinates computed at run time: GridSample, RoiAlign,
// MaxRoiPool and DeformConv, and also AffineGrid. Interpolation is a weighted sum of gathers.
#include "onnx/lower/node.hpp"
#include "onnx/lower/ops/interpolation.hpp"
#include "onnx/lower/ops/window_attributes.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

/// One interpolation tap: an integer coordinate along one axis, held as a float, and its weight.
struct Neighbour {
  Value place, weight;
};
using Taps = std::vector<Neighbour>;

Taps linear_taps(Value x) {
  const Value low = floor(x), share = x - low;
  return {{low, 1 - share}, {low + 1, share}};
}

Taps cubic_taps(Value x) {
  constexpr double kA = -0.75;
  const Value low = floor(x), share = x - low;
  return {{low - 1, far_cubic(1 + share, kA)},
          {low, near_cubic(share, kA)},
          {low + 1, near_cubic(1 - share, kA)},
          {low + 2, far_cubic(2 - share, kA)}};
}

Taps zero_outside(Taps taps, int64_t size) {
  for (Neighbour& tap : taps)
    tap.weight = select(logical_and(tap.place >= 0, tap.place < size), tap.weight, 0);
  return taps;
}

/// Returns weight * pixel for each combination of one tap per axis, such as the four corners of
/// bilinear interpolation. `image` is channels-last, and `sample` is the batch index. Coordinates
/// outside are clamped to the edge.
Values weighted_pixels(Value image, Value sample, const std::vector<Taps>& axes) {
  std::vector<Neighbour> joined{{sample, scalar(image.graph(), image.dtype(), 1)}};
  for (int axis = 0; axis < std::ssize(axes); ++axis) {
    const int64_t size = image.size(axis + 1);
    for (const Neighbour& before : std::exchange(joined, {})) {
      for (const Neighbour& tap : axes[axis]) {
        joined.push_back({before.place * size + cast(clamp(tap.place, 0, size - 1), DType::Int64),
                          before.weight * tap.weight});
      }
    }
  }
  Values terms;
  for (const Neighbour& tap : joined)
    terms.push_back(gather(join_axes(image, 0, image.rank() - 1), tap.place, 0) *
                    unsqueeze(tap.weight, -1));
  return terms;
}

Value combined(const Values& terms, Value (*combine)(Operand, Operand) = operator+) {
  Value total = terms[0];
  for (const Value term : std::span(terms).subspan(1)) total = combine(total, term);
  return total;
}

Value reflected(Value place, int64_t size, bool at_corners) {
  const int64_t period = std::max<int64_t>(2 * size - (at_corners ? 2 : 0), 1);
  const Value rest = place - floor(place / period) * period;
  return select(rest < size, rest, period - (at_corners ? 0 : 1) - rest);
}

Value grid_sample(Node& node) {
  const bool is_real = is_float(node.input(0).dtype());
  const Value image =
      channels_last(is_real ? widen(node.input(0)) : cast(node.input(0), DType::Float64));
  const int rank = image.rank() - 2;
  const Value grid = cast(node.ranked(1, rank + 2), image.dtype());
  if (grid.size(0) != image.size(0) || grid.size(-1) != rank)
    fail("the grid {} does not fit the input {}", grid.shape(), node.input(0).shape());
  const size_t mode =
      node.choice("mode", {"linear", "nearest", "cubic", "bilinear", "", "bicubic"}) % 3;
  const size_t padding = node.choice("padding_mode", {"zeros", "border", "reflection"});
  const bool at_corners = node.flag("align_corners");
  if (rank > 6) fail("an image of more than 6 axes is not supported");
  std::vector<Taps> axes;
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t size = image.size(axis + 1);
    const Value unit = pick(grid, -1, rank - 1 - axis) + 1;
    const Value x =
        clamp(at_corners ? unit / 2 * (size - 1) : (unit * size - 1) / 2, -0x1p40, 0x1p40);
    Taps taps = mode == 0   ? linear_taps(x)
                : mode == 2 ? cubic_taps(x)
                            : Taps{{round(x), full_like(x, 1)}};
    for (Neighbour& tap : taps)
      tap.place = padding == 2 ? reflected(tap.place, size, at_corners) : tap.place;
    axes.push_back(padding == 0 ? zero_outside(taps, size) : taps);
  }
  const Value samples = count_up(node.graph(), image.size(0), DType::Int64, rank);
  return channels_first(
      cast(combined(weighted_pixels(image, samples, axes)), node.input(0).dtype()));
}

Value affine_grid(Node& node) {
  const Shape sizes = node.known_integers(1);
  check_shape(sizes);
  const int64_t rank = std::ssize(sizes) - 2;
  const Value theta = widen(node.shaped(0, {node.input(0).size(0), rank, rank + 1}));
  const Shape positions(sizes.begin() + 2, sizes.end());
  const bool at_corners = node.flag("align_corners");
  Values columns;
  for (int axis = static_cast<int>(rank); axis-- > 0;) {
    const int64_t size = positions[axis];
    const Value index =
        count_up(node.graph(), size, theta.dtype(), static_cast<int>(rank) - 1 - axis);
    columns.push_back(flat(broadcast_to(
        (2 * index - (size - 1)) / (at_corners ? std::max<int64_t>(size - 1, 1) : size),
        positions)));
  }
  columns.push_back(full(node.graph(), {theta.dtype(), {element_count(positions)}}, 1));
  const Value grid = matmul(stack(columns, 1), transpose_matrix(theta));
  return cast(reshape(grid, image_shape(theta.size(0), positions, rank)), node.input(0).dtype());
}

/// RoiAlign's sampling points along one axis, as [boxes, bins, points]. `count` is each box's
/// number of points in a bin, and `is_real` is false for those that only pad it.
struct BinPoints {
  BinPoints(Value start, Value length, int64_t bins, int64_t ratio, int64_t size) {
    Graph& graph = start.graph();
    const Value bin = length / bins;
    count = ratio > 0 ? full_like(bin, static_cast<double>(ratio)) : relu(ceil(bin));
    // All boxes are padded to the largest number of points. The extra points get zero weight.
    const double most = ratio > 0 || bin.size() == 0
                            ? static_cast<double>(ratio)
                            : graph.known(reduce(Combiner::Max, count, {0})).item();
    if (!(most <= 1 << 16)) fail("a bin would have {} points along one axis", most);
    const Value point =
        count_up(graph, std::max<int64_t>(static_cast<int64_t>(most), 1), bin.dtype());
    const Value x = start + count_up(graph, bins, bin.dtype(), 1) * bin +
                    (point + 0.5) * bin / maximum(count, 1);
    is_real = broadcast_to(point < maximum(count, 1), x.shape());
    taps = linear_taps(clamp(x, 0, size - 1));
    const Value counts = logical_and(point < count, logical_and(x >= -1, x <= size));
    for (Neighbour& tap : taps) tap.weight = select(counts, tap.weight, 0);
  }

  Value count, is_real;
  Taps taps;
};

Value roi_align(Node& node) {
  const Value image = channels_last(widen(node.ranked(0, 4)));
  const int64_t count = node.input(2).size();
  const Value samples = checked_indices(node.shaped(2, {count}), image.size(0));
  const bool at_centers =
      node.opset() >= 16 &&
      node.choice("coordinate_transformation_mode", {"half_pixel", "output_half_pixel"}) == 0;
  const Value boxes =
      widen(node.shaped(1, {count, 4})) * node.number("spatial_scale", 1) - (at_centers ? 0.5 : 0);
  std::vector<Taps> axes;
  Value points = scalar(node.graph(), image.dtype(), 1),
        is_real = scalar(node.graph(), DType::Bool, 1);
  for (const int axis : {0, 1}) {
    const auto corner = [&](int64_t index) {
      return reshape(pick(boxes, 1, index), {count, 1, 1});
    };
    const Value length = corner(3 - axis) - corner(1 - axis);
    const int64_t bins = node.integer(axis == 0 ? "output_height" : "output_width", 1);
    check_shape({bins});
    BinPoints own(corner(1 - axis), at_centers ? length : maximum(length, 1), bins,
                  std::max<int64_t>(node.integer("sampling_ratio", 0), 0), image.size(axis + 1));
    // To [boxes, rows of bins, columns of bins, rows of points, columns of points].
    const auto spread = [&](Value x) { return unsqueeze(unsqueeze(x, 2 - axis), 4 - axis); };
    for (Neighbour& tap : own.taps) tap = {spread(tap.place), spread(tap.weight)};
    axes.push_back(own.taps);
    points = points * spread(maximum(own.count, 1));
    is_real = logical_and(is_real, spread(own.is_real));
  }
  const Values terms = weighted_pixels(image, reshape(samples, {count, 1, 1, 1, 1}), axes);
  const Value y =
      node.choice("mode", {"avg", "max"}) == 0
          ? sum(combined(terms), {3, 4}) / unsqueeze(points, -1)
          : reduce(Combiner::Max,
                   select(unsqueeze(is_real, -1), combined(terms, maximum), -INFINITY), {3, 4});
  return channels_first(cast(drop_axes(y, {3, 4}), node.input(0).dtype()));
}

Value roi_pool(Node& node) {
  const Value image = widen(node.ranked(0, 4));
  const int64_t count = node.ranked(1, 2).size(0);
  const Value boxes = widen(node.shaped(1, {count, 5}));
  const Shape bins = per_axis(node, "pooled_shape", 2, 0, 1);
  Value y = gather(image, checked_indices(cast(pick(boxes, 1, 0), DType::Int64), image.size(0)), 0);
  for (const int axis : {1, 0}) {
    const auto corner = [&](int64_t index) {
      const Value x =
          reshape(pick(boxes, 1, index), {count, 1, 1, 1, 1}) * node.number("spatial_scale", 1);
      return sign(x) * floor(abs(x) + 0.5);
    };
    const Value start = corner(2 - axis),
                length = maximum(corner(4 - axis) - start + 1, 1) / bins[axis];
    const Value bin = count_up(node.graph(), bins[axis], image.dtype(), 1);
    const Value place = count_up(node.graph(), image.size(2 + axis), image.dtype()) - start;
    const Value inside =
        logical_and(place >= floor(bin * length), place < ceil((bin + 1) * length));
    y = transpose_matrix(
        squeeze(reduce(Combiner::Max, select(inside, unsqueeze(y, 3), -INFINITY), {4}), 4));
  }
  return cast(select(equal(y, -INFINITY), 0, y), node.input(0).dtype());
}

Value deformable_conv(Node& node) {
  const Value x = channels_last(widen(node.input(0))), weight = widen(node.ranked(1, x.rank()));
  const Shape kernel(weight.shape().begin() + 2, weight.shape().end());
  if (node.integers("kernel_shape").value_or(kernel) != kernel || kernel.size() > 6)
    fail("kernel_shape does not fit the weight {}", weight.shape());
  WindowAttributes attributes(node, kernel);
  const Window& window = attributes.window;
  const Shape positions = attributes.slide_over(positions_of(x));
  const int rank = window.rank();
  const int64_t batch = x.size(0), taps = element_count(kernel), count = element_count(positions);
  const int64_t parts = node.integer("offset_group", 1), groups = node.integer("group", 1);
  // Each offset group of channels has its own offsets, so it is sampled as a separate image.
  const Value images = join_axes(move_axis(split_axis(x, -1, parts), -2, 1), 0);
  const auto per_tap = [&](size_t index, int64_t numbers) {
    Shape shape = positions;
    shape.insert(shape.begin(), {batch, parts * taps * numbers});
    return reshape(widen(node.shaped(index, shape)), {batch * parts, taps, numbers, count});
  };
  std::vector<Taps> axes;
  for (int axis = 0; axis < rank; ++axis) {
    const auto coordinate = [&](const Shape& shape) {
      return flat(
          broadcast_to(count_up(node.graph(), shape[axis], x.dtype(), rank - 1 - axis), shape));
    };
    const Value regular = unsqueeze(coordinate(kernel), 1) * window.dilations[axis] +
                          coordinate(positions) * window.strides[axis] - window.pads[axis];
    axes.push_back(
        zero_outside(linear_taps(regular + pick(per_tap(2, rank), 2, axis)), x.size(axis + 1)));
  }
  Value seen = combined(
      weighted_pixels(images, count_up(node.graph(), batch * parts, DType::Int64, 2), axes));
  if (node.optional(4)) seen = seen * transpose_matrix(per_tap(4, 1));
  // The samples form an im2col matrix, which a grouped matmul multiplies by the weight.
  const Value patches = reshape(move_axis(seen, 3, 1), {batch, x.size(-1) * taps, count});
  Value y = join_axes(
      matmul(split_axis(join_axes(weight, 1, rank + 1), 0, groups), split_axis(patches, 1, groups)),
      1);
  if (node.optional(3)) y = y + unsqueeze(widen(node.shaped(3, {weight.size(0)})), 1);
  Shape shape = positions;
  shape.insert(shape.begin(), {batch, weight.size(0)});
  return cast(reshape(y, shape), node.input(0).dtype());
}

}  // namespace

void add_sampling(Registry& registry) {
  registry.add("GridSample", "d", grid_sample);
  registry.add("AffineGrid", "ds", affine_grid);
  registry.add("RoiAlign", "ds", roi_align);
  registry.add("MaxRoiPool", "ds", roi_pool);
  registry.add("DeformConv", "dwdwd", deformable_conv);
}

}  // namespace onnxgrad::onnx
