// Pooling.
#include "onnx/ops/window_attributes.hpp"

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

Value lp_pool(Node& node) {
  const Pooling pool(node);
  const auto power = static_cast<double>(node.integer("p", 2));
  return channels_first(
      pow(sum_pool(pow(abs(pool.x), power), pool.window(), pool.positions), 1 / power));
}

Axes spatial_axes(Value x) { return axis_range(2, x.rank()); }

}  // namespace

void add_pools(Registry& registry) {
  registry.add("MaxPool", "d", maximum_pool);
  registry.add("AveragePool", "d", average_pool);
  registry.add("LpPool", "d", lp_pool);
  registry.add("GlobalAveragePool", "d",
               [](Node& node) { return mean(node.input(0), spatial_axes(node.input(0))); });
  registry.add("GlobalMaxPool", "d", [](Node& node) {
    return reduce(Combiner::Max, node.input(0), spatial_axes(node.input(0)));
  });
}

}  // namespace onnxgrad::onnx
