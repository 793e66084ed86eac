// The pooling operators, and MaxUnpool and Col2Im, which scatter windows back into an image.
#include "onnx/lower/ops/window_attributes.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

struct Pooling {
  explicit Pooling(Node& node)
      : x(channels_last(node.input(0))),
        attributes(node, per_axis(node, "kernel_shape", x.rank() - 2, 0, 1)),
        positions(attributes.slide_over(positions_of(x), node.flag("ceil_mode"))) {}

  const Window& window() const { return attributes.window; }

  Value x;
  WindowAttributes attributes;
  Shape positions;
};

Values maximum_pool(Node& node) {
  const Pooling pool(node);
  const Window& window = pool.window();
  const bool column_major = node.flag("storage_order");
  const Maximum best = max_pool(pool.x, window, pool.positions);
  if (!node.wants(1)) return {channels_first(best.value)};

  const Shape sizes = positions_of(pool.x);
  Axes order = axis_range(0, window.rank());
  if (column_major) std::ranges::reverse(order);
  const Strides strides = dense_strides(sizes, order);
  const auto number = [](int64_t value) { return static_cast<double>(value); };
  Value tap = cast(best.tap, DType::Int64);
  Value index = (iota_along(tap, 0) * number(pool.x.size(-1)) + iota_along(tap, -1)) *
                number(element_count(sizes));
  for (int axis = window.rank(); axis-- > 0; tap = tap / number(window.kernel[axis])) {
    const Value place = iota_along(tap, axis + 1) * number(window.strides[axis]) +
                        tap % number(window.kernel[axis]) * number(window.dilations[axis]);
    index = index + (place - number(window.pads[axis])) * number(strides[axis]);
  }
  return {channels_first(best.value), channels_first(index)};
}

Value average_pool(Node& node) {
  const Pooling pool(node);
  const Window& window = pool.window();
  const bool counts_pads = node.flag("count_include_pad");
  const DType dtype = wide(pool.x.dtype());
  Value divisor = scalar(node.graph(), dtype, 1);
  for (int axis = 0; axis < window.rank(); ++axis) {
    const int64_t low = counts_pads ? -window.pads[axis] : 0;
    const int64_t high = pool.x.size(axis + 1) + (counts_pads ? pool.attributes.end_pads[axis] : 0);
    std::vector<int64_t> counts(pool.positions[axis]);
    for (int64_t position = 0; position < std::ssize(counts); ++position) {
      for (int64_t tap = 0; tap < window.kernel[axis]; ++tap) {
        const int64_t at =
            position * window.strides[axis] + tap * window.dilations[axis] - window.pads[axis];
        if (at >= low && at < high) ++counts[position];
      }
    }
    if (std::ranges::count(counts, counts[0]) == std::ssize(counts)) counts.resize(1);
    Shape shape(pool.x.rank(), 1);
    shape[axis + 1] = std::ssize(counts);
    divisor = divisor * node.graph().constant(Tensor::from(shape, counts).astype(dtype));
  }
  return channels_first(
      cast(widen(sum_pool(pool.x, window, pool.positions)) / divisor, pool.x.dtype()));
}

double power_of(Node& node) {
  const double power =
      node.opset() < 2 ? node.number("p", 2) : static_cast<double>(node.integer("p", 2));
  if (!(power > 0)) fail("p is {}, but must be positive", power);
  return power;
}

Value lp_pool(Node& node) {
  const Pooling pool(node);
  const double power = power_of(node);
  const Value total = sum_pool(pow(abs(widen(pool.x)), power), pool.window(), pool.positions);
  return channels_first(cast(root_of_sum(total, power), pool.x.dtype()));
}

Axes spatial_axes(Value x) { return axis_range(std::min(x.rank(), 2), x.rank()); }

Value global_lp_pool(Node& node) {
  const Value x = abs(widen(node.input(0)));
  const double power = power_of(node);
  // Divide by the largest element first, so that no power overflows.
  const Value largest = stop_gradient(reduce(Combiner::Max, x, spatial_axes(x)));
  const Value unit = select(logical_and(largest > 0, largest < INFINITY), largest, 1);
  return cast(unit * root_of_sum(sum(pow(x / unit, power), spatial_axes(x)), power),
              node.input(0).dtype());
}

Value unpool(Node& node) {
  const Value x = node.input(0);
  const WindowAttributes given(node,
                               per_axis(node, "kernel_shape", channels_last(x).rank() - 2, 0, 1));
  const Window& window = given.window;
  Shape shape = x.shape();
  for (int axis = 0; axis < window.rank(); ++axis) {
    shape[axis + 2] = (shape[axis + 2] - 1) * window.strides[axis] + window.kernel[axis] -
                      window.pads[axis] - given.end_pads[axis];
  }
  if (node.optional(2)) shape = node.known_integers(2);
  check_shape(shape);
  const Value zeros = full(x.graph(), {x.dtype(), {element_count(shape)}}, 0);
  const Value indices = checked_indices(node.shaped(1, x.shape()), zeros.size());
  return reshape(scatter(zeros, indices, x, 0, Combiner::Replace), shape);
}

Value columns_to_image(Node& node) {
  const Shape sizes = node.known_integers(1), kernel = node.known_integers(2);
  check_shape(sizes);
  check_shape(kernel);
  if (sizes.size() != kernel.size())
    fail("the image {} and the block {} differ in rank", sizes, kernel);
  WindowAttributes given(node, kernel);
  const Shape positions = given.slide_over(sizes);
  const Value columns = node.ranked(0, 3);
  const int64_t taps = element_count(kernel), channels = columns.size(1) / taps;
  node.shaped(0, {columns.size(0), channels * taps, element_count(positions)});
  Values shares;
  for (int64_t tap = 0; tap < taps; ++tap) {
    shares.push_back(reshape(transpose_matrix(slice(columns, 1, tap, channels, taps)),
                             image_shape(columns.size(0), positions, channels)));
  }
  return channels_first(sum_tap_terms(shares, given.window, sizes));
}

}  // namespace

void add_pools(Registry& registry) {
  registry.add("MaxPool", "d", maximum_pool);
  registry.add("AveragePool", "d", average_pool);
  registry.add("GlobalLpPool", "d", global_lp_pool);
  registry.add("MaxUnpool", "ds", unpool);
  registry.add("Col2Im", "ds", columns_to_image);
  registry.add("LpPool", "d", lp_pool);
  registry.add("GlobalAveragePool", "d",
               [](Node& node) { return mean(node.input(0), spatial_axes(node.input(0))); });
  registry.add("GlobalMaxPool", "d", [](Node& node) {
    return reduce(Combiner::Max, node.input(0), spatial_axes(node.input(0)));
  });
}

}  // namespace onnxgrad::onnx
