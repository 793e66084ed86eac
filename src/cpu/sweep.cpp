// Which taps reach which positions.
#include "cpu/sweep.hpp"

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

/// Position `i` of the image is read by tap `t` from `(i + pad - t * dilation) / stride`, if that
/// is whole. Taps are taken from the last down, so that their sources ascend.
AxisSweep transposed_phase(const AxisSweep& forward, int64_t phase) {
  const int64_t common = std::gcd(forward.stride, forward.dilation);
  AxisSweep sweep{ceil_div(forward.count - phase, forward.stride), phase, forward.stride,
                  forward.source_size};
  sweep.dilation = forward.dilation / common;
  sweep.tap_step = -forward.stride / common;
  sweep.taps = 0;
  for (int64_t tap = forward.taps; tap-- > 0;) {
    const int64_t reach = phase - forward.origin - tap * forward.dilation;
    if (reach % forward.stride != 0 || sweep.taps++ > 0) continue;
    sweep.first_tap = tap;
    sweep.origin = reach / forward.stride;
  }
  return sweep;
}

/// Every `count`th position, from number `phase` on.
AxisSweep thinned(AxisSweep axis, int64_t phase, int64_t count) {
  axis.count = ceil_div(axis.count - phase, count);
  axis.first += phase * axis.step;
  axis.origin += phase * axis.stride;
  // A single position may have any stride, and that of the taps cannot overflow.
  axis.stride = axis.count > 1 ? axis.stride * count : axis.dilation;
  if (axis.count > 1) axis.step *= count;
  return axis;
}

/// For a stride that is a multiple of the dilation. Positions with no taps get a comb that sees
/// nothing, which writes their zeros.
void add_combs(const AxisSweep& axis, int64_t channels, std::vector<Comb>& combs) {
  const int64_t spacing = axis.stride / axis.dilation, taps = std::max<int64_t>(axis.taps, 1);
  for (int64_t start = 0; start < std::min(spacing, taps); ++start) {
    for (int64_t tap = start; tap < taps; tap += combs.back().teeth * spacing) {
      const int64_t teeth = *std::ranges::find_if(
          Comb::kSizes, [&](int64_t size) { return tap + (size - 1) * spacing < taps; });
      const auto elements_before = [&](int64_t position) {
        return ceil_div(std::max<int64_t>(position - axis.source(0, tap), 0), axis.stride);
      };
      const int64_t end = std::min(elements_before(axis.source_size), axis.count + teeth - 1);
      combs.push_back({teeth, axis.window_tap(tap), spacing * axis.tap_step, axis.count,
                       axis.first * channels, axis.step * channels, axis.source(0, tap) * channels,
                       axis.stride * channels, elements_before(0), axis.taps > 0 ? end : 0,
                       tap > 0});
    }
  }
}

}  // namespace

Range AxisSweep::inside(int64_t position) const {
  const int64_t start = source(position, 0);
  const int64_t low = start >= 0 ? 0 : std::min(ceil_div(-start, dilation), taps);
  const int64_t high =
      start + (taps - 1) * dilation < source_size
          ? taps
          : std::min(ceil_div(std::max<int64_t>(source_size - start, 0), dilation), taps);
  return {low, std::max<int64_t>(high - low, 0)};
}

int64_t AxisSweep::next_change(int64_t position) const {
  const int64_t room = source_size - source(position, taps - 1);
  if (source(position, 0) < 0 || room <= 0) return position + 1;
  return std::min(position + ceil_div(room, stride), count);
}

std::vector<AxisSweep> AxisSweep::without_padding() const {
  std::vector<AxisSweep> pieces;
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

Sweep::Sweep(const ir::Window& window, const Shape& source_shape, const Shape& result_shape,
             bool transposed)
    : kernel(on_three_axes(window.kernel, 1)),
      source(positions_in(source_shape)),
      result(positions_in(result_shape)) {
  const Sizes strides = on_three_axes(window.strides, 1);
  const Sizes dilations = on_three_axes(window.dilations, 1);
  const Sizes pads = on_three_axes(window.pads, 0);
  for (size_t axis = 0; axis < 3; ++axis) {
    const AxisSweep forward{result[axis],    0,           1,           source[axis], strides[axis],
                            dilations[axis], -pads[axis], kernel[axis]};
    if (!transposed) phases[axis].push_back(forward);
    for (int64_t phase = 0; transposed && phase < std::min(strides[axis], result[axis]); ++phase) {
      phases[axis].push_back(transposed_phase(forward, phase));
    }
  }
}

Sweep sweep_of(const ir::Step& step) {
  return {std::get<ir::Window>(step.attributes), step.inputs[0].shape, swept_by(step).shape,
          step.op == ir::Op::ConvDataGrad || step.op == ir::Op::MaxPoolGrad ||
              step.op == ir::Op::SumPoolGrad};
}

std::vector<std::array<AxisSweep, 3>> combinations(const Phases& phases) {
  std::vector<std::array<AxisSweep, 3>> all;
  for (const AxisSweep& planes : phases[0]) {
    for (const AxisSweep& lines : phases[1]) {
      for (const AxisSweep& widths : phases[2]) all.push_back({planes, lines, widths});
    }
  }
  return all;
}

std::vector<Comb> Sweep::combs(int64_t channels) const {
  std::vector<Comb> all;
  for (const AxisSweep& axis : phases[2]) {
    const int64_t count = axis.dilation / std::gcd(axis.stride, axis.dilation);
    for (int64_t phase = 0; phase < std::min(count, axis.count); ++phase)
      add_combs(thinned(axis, phase, count), channels, all);
  }
  return all;
}

}  // namespace onnxgrad::cpu
