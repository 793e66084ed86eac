// Builds the implicit GEMM's layouts of planes and shifts, and searches them for the cheapest.
#include "cpu/conv/implicit_gemm.hpp"

#include <cmath>
#include <limits>

namespace onnxgrad::cpu {
namespace {

/// A tap's plane and shift along one Shifted axis.
ImplicitGemm::TapRows place_of(const AxisGeometry& axis, int64_t tap) {
  if (axis.stride == 1) return {0, tap * axis.dilation};
  return {tap % axis.stride, tap / axis.stride};
}

/// The axis as it is laid out for packing: its positions are the rows, idle ones included, and its
/// taps are the planes.
AxisGeometry laid(AxisGeometry axis, ImplicitGemm::Way way) {
  if (way != ImplicitGemm::Shifted) return axis;
  const int64_t reach = place_of(axis, axis.taps - 1).shift, count = axis.count;
  axis.taps = std::min(axis.taps, axis.stride);
  axis.count += reach;
  // The padding at the end of one line can double as that at the start of the next.
  for (int64_t shared = 0; axis.count > count && axis.source(shared, axis.taps - 1) < 0 &&
                           axis.source(axis.count - 1, 0) >= axis.source_size;
       ++shared)
    --axis.count;
  return axis;
}

/// Tries each combination of ways for one phase, appends the cheapest to `phases`, and returns its
/// cycles. They are infinite if there is none.
double add_cheapest(const KernelSpec& spec, const ConvGeometry& geometry,
                    const std::array<AxisGeometry, 3>& axes, std::vector<ImplicitGemm>& phases) {
  constexpr int64_t kMostTaps = 4096;
  const ir::Launch& launch = spec.launch;
  double lowest = std::numeric_limits<double>::infinity();
  if (axes[0].taps * axes[1].taps * axes[2].taps > kMostTaps) return lowest;
  const std::shared_ptr<const GemmOperands> product = im2col_gemm(spec, geometry, axes);
  if (std::min({product->m, product->n, product->k}) == 0) return lowest;
  ImplicitGemm::Ways best{};
  for (const ImplicitGemm::Way deep : ImplicitGemm::ways_along(launch, axes, 0)) {
    for (const ImplicitGemm::Way down : ImplicitGemm::ways_along(launch, axes, 1)) {
      for (const ImplicitGemm::Way across : ImplicitGemm::ways_along(launch, axes, 2)) {
        const ImplicitGemm trial(spec, product, axes, {deep, down, across});
        const double cycles = launch.op == ir::Op::ConvWeightGrad
                                  ? implicit_gemm_weight_cycles(trial)
                                  : implicit_gemm_cycles(trial);
        if (cycles >= lowest) continue;
        lowest = cycles;
        best = {deep, down, across};
      }
    }
  }
  if (std::isfinite(lowest)) phases.emplace_back(spec, product, axes, best);
  return lowest;
}

}  // namespace

std::vector<ImplicitGemm::Way> ImplicitGemm::ways_along(const ir::Launch& launch,
                                                        const std::array<AxisGeometry, 3>& axes,
                                                        size_t number) {
  const AxisGeometry& axis = axes[number];
  const auto& window = std::get<ir::Window>(launch.attributes);
  std::vector<Way> ways{Apart};
  if (axis.taps == 1) return ways;
  if (number == 2 && axis.dilation == 1 && window.groups == 1) ways.push_back(Joined);
  if ((axis.stride > 1 && axis.dilation > 1) || axis.dilation > axis.count ||
      place_of(axis, axis.taps - 1).shift > axis.count)
    return ways;
  // A weight gradient also sums over the idle rows, where dY is zero. As 0 * NaN is NaN, that
  // spreads a NaN in the image to more taps. So `direct` forbids it, and idle rows must never read
  // a pixel that no real window reads.
  const AxisGeometry rows = laid(axis, Shifted);
  const int64_t last = std::min(rows.source(rows.count - 1, rows.taps - 1), axis.source_size - 1);
  if (launch.op != ir::Op::ConvWeightGrad ||
      (!window.direct && last <= axis.source(axis.count - 1, axis.taps - 1)))
    ways.push_back(Shifted);
  return ways;
}

ImplicitGemm::ImplicitGemm(const KernelSpec& spec, std::shared_ptr<const GemmOperands> operands,
                           const std::array<AxisGeometry, 3>& axes, const Ways& ways)
    : product(std::move(operands)),
      microkernel(spec.simd,
                  has_bf16_operands(spec.launch) ? Microkernel::AmxBf16 : Microkernel::AmxBf16x3),
      image(spec.simd, spec.launch.inputs[0],
            {laid(axes[0], ways[0]), laid(axes[1], ways[1]), laid(axes[2], ways[2])},
            product->batches),
      channels(image.channels * (ways[2] == Joined ? axes[2].taps : 1)),
      planes(image.columns() / channels),
      taps{{0, 0}},
      axes_(axes) {
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    const bool is_joined = ways[axis] == Joined;
    const AxisGeometry& rows = image.axes[axis];
    std::vector<TapRows> inner;
    for (const TapRows& outer : taps) {
      for (int64_t tap = 0; tap < (is_joined ? 1 : axes[axis].taps); ++tap) {
        const TapRows own = ways[axis] == Shifted ? place_of(axes[axis], tap) : TapRows{tap, 0};
        inner.push_back({outer.plane * (is_joined ? 1 : rows.taps) + own.plane,
                         outer.shift * rows.count + own.shift});
      }
    }
    taps = std::move(inner);
  }
}

Range ImplicitGemm::positions_from(int64_t row) const {
  const auto [sample, depth, height, width] = image.position_of(row);
  const auto& [deep, down, across] = axes_;
  if (depth >= deep.count || height >= down.count || width >= across.count)
    return {-1, image.axes[2].count - width};
  return {((sample * deep.count + depth) * down.count + height) * across.count + width,
          across.count - width};
}

ImplicitGemms implicit_gemms(const KernelSpec& spec) {
  const ConvGeometry geometry = geometry_of(spec.launch);
  ImplicitGemms all;
  for (const auto& axes : combinations(geometry.phases)) {
    all.cycles += add_cheapest(spec, geometry, axes, all.phases);
    if (std::isinf(all.cycles)) break;
  }
  return all;
}

}  // namespace onnxgrad::cpu
