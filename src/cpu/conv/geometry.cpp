// Works out which taps reach which positions: stride phases, runs without padding, and depthwise
// row passes.
#include "cpu/conv/geometry.hpp"

#include <numeric>

namespace onnxgrad::cpu {
namespace {

Sizes on_three_axes(std::span<const int64_t> numbers, int64_t filler) {
  Sizes sizes{filler, filler, filler};
  std::ranges::copy_backward(numbers, sizes.end());
  return sizes;
}

Sizes positions_in(const Shape& image) {
  return on_three_axes(std::span(image).subspan(1, image.size() - 2), 1);
}

/// One stride phase of a data gradient. Position `i` of the image gets a term through tap `t` from
/// output position `(i + pad - t * dilation) / stride`, if that is an integer. Taps are taken in
/// reverse, so that their source positions ascend.
AxisGeometry transposed_phase(const AxisGeometry& forward, int64_t phase) {
  const int64_t common = std::gcd(forward.stride, forward.dilation);
  AxisGeometry geometry{ceil_div(forward.count - phase, forward.stride), phase, forward.stride,
                        forward.source_size};
  geometry.dilation = forward.dilation / common;
  geometry.tap_step = -forward.stride / common;
  geometry.taps = 0;
  for (int64_t tap = forward.taps; tap-- > 0;) {
    const int64_t reach = phase - forward.origin - tap * forward.dilation;
    if (reach % forward.stride != 0 || geometry.taps++ > 0) continue;
    geometry.first_tap = tap;
    geometry.origin = reach / forward.stride;
  }
  return geometry;
}

/// Keeps every `count`th position, from number `phase` on.
AxisGeometry thinned(AxisGeometry axis, int64_t phase, int64_t count) {
  axis.count = ceil_div(axis.count - phase, count);
  axis.first += phase * axis.step;
  axis.origin += phase * axis.stride;
  // With a single position the stride is arbitrary. The dilation is used, since that cannot
  // overflow.
  axis.stride = axis.count > 1 ? axis.stride * count : axis.dilation;
  if (axis.count > 1) axis.step *= count;
  return axis;
}

/// Adds the row passes for an axis whose stride is a multiple of its dilation. A pass takes taps
/// that lie one stride apart, so that neighbouring positions share their loads. Positions with no
/// taps get a pass that reads nothing, and writes their zeros.
void add_row_passes(const AxisGeometry& axis, int64_t channels,
                    std::vector<DepthwiseRow>& row_passes) {
  const int64_t spacing = axis.stride / axis.dilation, taps = std::max<int64_t>(axis.taps, 1);
  for (int64_t start = 0; start < std::min(spacing, taps); ++start) {
    for (int64_t tap = start; tap < taps; tap += row_passes.back().row_taps * spacing) {
      const int64_t row_taps = *std::ranges::find_if(
          DepthwiseRow::kSizes, [&](int64_t size) { return tap + (size - 1) * spacing < taps; });
      const auto elements_before = [&](int64_t position) {
        return ceil_div(std::max<int64_t>(position - axis.source(0, tap), 0), axis.stride);
      };
      const int64_t end = std::min(elements_before(axis.source_size), axis.count + row_taps - 1);
      row_passes.push_back({row_taps, axis.window_tap(tap), spacing * axis.tap_step, axis.count,
                            axis.first * channels, axis.step * channels,
                            axis.source(0, tap) * channels, axis.stride * channels,
                            elements_before(0), axis.taps > 0 ? end : 0, tap > 0});
    }
  }
}

}  // namespace

Range AxisGeometry::inside(int64_t position) const {
  const int64_t start = source(position, 0);
  const int64_t low = start >= 0 ? 0 : std::min(ceil_div(-start, dilation), taps);
  const int64_t high =
      start + (taps - 1) * dilation < source_size
          ? taps
          : std::min(ceil_div(std::max<int64_t>(source_size - start, 0), dilation), taps);
  return {low, std::max<int64_t>(high - low, 0)};
}

int64_t AxisGeometry::next_change(int64_t position) const {
  const int64_t room = source_size - source(position, taps - 1);
  if (source(position, 0) < 0 || room <= 0) return position + 1;
  return std::min(position + ceil_div(room, stride), count);
}

std::vector<AxisGeometry> AxisGeometry::without_padding() const {
  std::vector<AxisGeometry> pieces;
  for (int64_t position = 0, end = 0; position < count; position = end) {
    end = next_change(position);
    Range seen = inside(position);
    if (seen.count == 0) seen.first = 0;
    if (pieces.empty() || pieces.back().taps != seen.count ||
        pieces.back().first_tap != window_tap(seen.first)) {
      pieces.push_back({0, first + position * step, step, source_size, stride, dilation,
                        source(position, seen.first), seen.count, window_tap(seen.first),
                        tap_step});
    }
    pieces.back().count += end - position;
  }
  return pieces;
}

ConvGeometry::ConvGeometry(const ir::Window& window, const Shape& source_shape,
                           const Shape& result_shape, bool transposed)
    : kernel(on_three_axes(window.kernel, 1)),
      source(positions_in(source_shape)),
      result(positions_in(result_shape)) {
  const Sizes strides = on_three_axes(window.strides, 1);
  const Sizes dilations = on_three_axes(window.dilations, 1);
  const Sizes pads = on_three_axes(window.pads, 0);
  for (size_t axis = 0; axis < 3; ++axis) {
    const AxisGeometry forward{
        result[axis],    0,           1,           source[axis], strides[axis],
        dilations[axis], -pads[axis], kernel[axis]};
    if (!transposed) phases[axis].push_back(forward);
    for (int64_t phase = 0; transposed && phase < std::min(strides[axis], result[axis]); ++phase) {
      phases[axis].push_back(transposed_phase(forward, phase));
    }
  }
}

ConvGeometry geometry_of(const ir::Launch& launch) {
  return {std::get<ir::Window>(launch.attributes), launch.inputs[0].shape,
          filtered_image_of(launch).shape,
          launch.op == ir::Op::ConvDataGrad || launch.op == ir::Op::MaxPoolGrad ||
              launch.op == ir::Op::SumPoolGrad};
}

std::vector<std::array<AxisGeometry, 3>> combinations(const Phases& phases) {
  std::vector<std::array<AxisGeometry, 3>> all;
  for (const AxisGeometry& planes : phases[0]) {
    for (const AxisGeometry& lines : phases[1]) {
      for (const AxisGeometry& widths : phases[2]) all.push_back({planes, lines, widths});
    }
  }
  return all;
}

std::vector<DepthwiseRow> ConvGeometry::row_passes(int64_t channels) const {
  std::vector<DepthwiseRow> all;
  for (const AxisGeometry& axis : phases[2]) {
    const int64_t count = axis.dilation / std::gcd(axis.stride, axis.dilation);
    for (int64_t phase = 0; phase < std::min(count, axis.count); ++phase)
      add_row_passes(thinned(axis, phase, count), channels, all);
  }
  return all;
}

}  // namespace onnxgrad::cpu
