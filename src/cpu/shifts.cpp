// Laying out the rows of a padded image, and choosing how.
#include "cpu/shifts.hpp"

#include <cmath>
#include <limits>

namespace onnxgrad::cpu {
namespace {

/// Along one axis that is shifted.
Shifts::Tap place_of(const AxisSweep& axis, int64_t tap) {
  if (axis.stride == 1) return {0, tap * axis.dilation};
  return {tap % axis.stride, tap / axis.stride};
}

/// With a position for each row, and a tap for each plane.
AxisSweep laid(AxisSweep axis, Shifts::Way way) {
  if (way != Shifts::Shifted) return axis;
  const int64_t reach = place_of(axis, axis.taps - 1).shift, count = axis.count;
  axis.taps = std::min(axis.taps, axis.stride);
  axis.count += reach;
  // The padding that ends a line can be that which starts the next.
  for (int64_t shared = 0; axis.count > count && axis.source(shared, axis.taps - 1) < 0 &&
                           axis.source(axis.count - 1, 0) >= axis.source_size;
       ++shared)
    --axis.count;
  return axis;
}

/// Adds the best layout of a phase, if it has one, and returns its cycles.
double add_cheapest(const Setting& setting, const Sweep& sweep,
                    const std::array<AxisSweep, 3>& axes, std::vector<Shifts>& phases) {
  constexpr int64_t kMostTaps = 4096;
  const ir::Step& step = setting.step;
  double lowest = std::numeric_limits<double>::infinity();
  if (axes[0].taps * axes[1].taps * axes[2].taps > kMostTaps) return lowest;
  const std::shared_ptr<const Operands> product = patch_product(setting, sweep, axes);
  if (std::min({product->rows, product->columns, product->depth}) == 0) return lowest;
  Shifts::Ways best{};
  for (const Shifts::Way deep : Shifts::ways_along(step, axes, 0)) {
    for (const Shifts::Way down : Shifts::ways_along(step, axes, 1)) {
      for (const Shifts::Way across : Shifts::ways_along(step, axes, 2)) {
        const Shifts trial(setting, product, axes, {deep, down, across});
        const double cycles = step.op == ir::Op::ConvWeightGrad ? shifted_weight_cycles(trial)
                                                                : shifted_cycles(trial);
        if (cycles >= lowest) continue;
        lowest = cycles;
        best = {deep, down, across};
      }
    }
  }
  if (std::isfinite(lowest)) phases.emplace_back(setting, product, axes, best);
  return lowest;
}

/// With the gathering of patches, which a weight's gradient also transposes.
double cycles_of(const ir::Step& step, const Operands& direct) {
  const double cycles = direct.multiplier.cycles({direct.rows, direct.columns, direct.depth});
  // Float32 moves to AMX only for a clear gain, as in Multiplier::best.
  if (!direct.multiplier.has_tiles()) return cycles * (is_narrow_product(step) ? 1.3 : 0.85);
  return cycles + static_cast<double>(direct.rows) * static_cast<double>(direct.depth) *
                      (step.op == ir::Op::ConvWeightGrad ? 1 : 0.25);
}

}  // namespace

std::vector<Shifts::Way> Shifts::ways_along(const ir::Step& step,
                                            const std::array<AxisSweep, 3>& axes, size_t number) {
  const AxisSweep& axis = axes[number];
  const auto& window = std::get<ir::Window>(step.attributes);
  std::vector<Way> ways{Apart};
  if (axis.taps == 1) return ways;
  if (number == 2 && axis.dilation == 1 && window.groups == 1) ways.push_back(Joined);
  if ((axis.stride > 1 && axis.dilation > 1) || axis.dilation > axis.count ||
      place_of(axis, axis.taps - 1).shift > axis.count)
    return ways;
  // Idle rows count in a weight's gradient, as zeros, and so spread a NaN to more taps. They must
  // not meet one that no window sees.
  const AxisSweep rows = laid(axis, Shifted);
  const int64_t last = std::min(rows.source(rows.count - 1, rows.taps - 1), axis.source_size - 1);
  if (step.op != ir::Op::ConvWeightGrad ||
      (!window.direct && last <= axis.source(axis.count - 1, axis.taps - 1)))
    ways.push_back(Shifted);
  return ways;
}

Shifts::Shifts(const Setting& setting, std::shared_ptr<const Operands> operands,
               const std::array<AxisSweep, 3>& axes, const Ways& ways)
    : product(std::move(operands)),
      multiplier(setting.simd,
                 is_narrow_product(setting.step) ? Multiplier::Tiles : Multiplier::SplitTiles),
      image(setting.simd, setting.step.inputs[0],
            {laid(axes[0], ways[0]), laid(axes[1], ways[1]), laid(axes[2], ways[2])},
            product->batches),
      channels(image.channels * (ways[2] == Joined ? axes[2].taps : 1)),
      planes(image.columns() / channels),
      taps{{0, 0}},
      axes_(axes) {
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    const bool is_joined = ways[axis] == Joined;
    const AxisSweep& rows = image.axes[axis];
    std::vector<Tap> inner;
    for (const Tap& outer : taps) {
      for (int64_t tap = 0; tap < (is_joined ? 1 : axes[axis].taps); ++tap) {
        const Tap own = ways[axis] == Shifted ? place_of(axes[axis], tap) : Tap{tap, 0};
        inner.push_back({outer.plane * (is_joined ? 1 : rows.taps) + own.plane,
                         outer.shift * rows.count + own.shift});
      }
    }
    taps = std::move(inner);
  }
}

Range Shifts::positions_from(int64_t row) const {
  const auto [sample, depth, height, width] = image.position_of(row);
  const auto& [deep, down, across] = axes_;
  if (depth >= deep.count || height >= down.count || width >= across.count)
    return {-1, image.axes[2].count - width};
  return {((sample * deep.count + depth) * down.count + height) * across.count + width,
          across.count - width};
}

std::vector<Shifts> shifts_for(const Setting& setting, const Products& direct) {
  const ir::Step& step = setting.step;
  // The three terms of a float32 cannot be shifted along the depth.
  if (setting.simd.amx.multiply == nullptr ||
      (step.op == ir::Op::ConvWeightGrad && !is_narrow_product(step)))
    return {};
  double gain = 0;
  for (const std::unique_ptr<Operands>& product : direct) gain += cycles_of(step, *product);
  const Sweep sweep = sweep_of(step);
  std::vector<Shifts> phases;
  for (const auto& axes : combinations(sweep.phases)) {
    gain -= add_cheapest(setting, sweep, axes, phases);
    if (gain <= 0) return {};
  }
  return phases;
}

}  // namespace onnxgrad::cpu
