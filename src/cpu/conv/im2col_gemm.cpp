// Convolution as GEMMs with an im2col matrix, one for each phase, batched over the groups:
//   forward:          Y[positions, filters] = im2col(X) * W[taps * channels, filters]
//   data gradient:    dX[positions, channels] = im2col(dY) * W'[taps * filters, channels]
//   weight gradient:  dW[taps * channels, filters] = im2col(X)^T * dY[positions, filters]
// W' is W with its taps reversed, and each tap's matrix transposed.
#include "core/convert.hpp"
#include "cpu/conv/im2col.hpp"
#include "cpu/view_walk.hpp"

namespace onnxgrad::cpu {
namespace {

using ir::Op;
using ir::View;

/// Maps the row numbers of a GEMM's matrix to offsets in a tensor, where they lie on a strided 4-D
/// grid.
class Grid {
 public:
  Grid(int64_t offset, Shape shape, Strides strides)
      : offset_(offset),
        view_(ir::coalesced({-1, 0, DType::Undefined, std::move(shape), std::move(strides)},
                            {0, 1, 2, 3})) {}

  /// The rows from number `first` on, for as long as their offsets ascend by one stride.
  Rows from(int64_t first) const {
    const int64_t pitch = view_.strides.back(), length = view_.shape.back();
    return {offset_ + offset_of(view_, first, view_.shape.size()), std::abs(pitch),
            pitch > 0 ? length - divide(first, length).rest : 1};
  }

 private:
  int64_t offset_;
  View view_;
};

/// The pixels that `axes` selects, in an image with the shape of `geometry`'s result.
Grid grid_of_positions(const View& image, const ConvGeometry& geometry,
                       const std::array<AxisGeometry, 3>& axes) {
  const auto& [planes, lines, widths] = axes;
  const int64_t pixel = image.shape.back(), line = pixel * geometry.result[2];
  const int64_t plane = line * geometry.result[1];
  return {
      planes.first * plane + lines.first * line + widths.first * pixel,
      {image.shape[0], planes.count, lines.count, widths.count},
      {plane * geometry.result[0], planes.step * plane, lines.step * line, widths.step * pixel}};
}

/// The rows of a weight for the taps that `axes` selects: `channels` rows per tap, `spacing`
/// elements apart.
Grid grid_of_taps(const View& weight, const ConvGeometry& geometry,
                  const std::array<AxisGeometry, 3>& axes, int64_t channels, int64_t spacing) {
  const auto& [planes, lines, widths] = axes;
  const int64_t tap = weight.shape.end()[-2] * weight.shape.back();
  return {geometry.tap_number(planes.first_tap, lines.first_tap, widths.first_tap) * tap,
          {planes.taps, lines.taps, widths.taps, channels},
          {geometry.tap_number(planes.tap_step, 0, 0) * tap,
           geometry.tap_number(0, lines.tap_step, 0) * tap, widths.tap_step * tap, spacing}};
}

/// A is the im2col matrix of input 0, for the positions and taps in `axes`, and B is input 1. The
/// GEMM's batches are the groups.
class Im2colGemm : public GemmOperands {
 public:
  Im2colGemm(const KernelSpec& spec, const ConvGeometry& geometry,
             const std::array<AxisGeometry, 3>& axes)
      : GemmOperands(spec.simd),
        launch_(spec.launch),
        is_weight_gradient_(launch_.op == Op::ConvWeightGrad),
        is_data_gradient_(launch_.op == Op::ConvDataGrad),
        weight_(is_weight_gradient_ ? launch_.product : launch_.inputs[1]),
        im2col_(spec.simd, launch_.inputs[0], axes,
                std::get<ir::Window>(launch_.attributes).groups),
        positions_(grid_of_positions(filtered_image_of(launch_), geometry, axes)),
        taps_(grid_of_taps(weight_, geometry, axes, im2col_.channels,
                           is_data_gradient_ ? 1 : weight_.shape.back())) {
    batches = std::get<ir::Window>(launch_.attributes).groups;
    n = launch_.product.shape.back() / batches;
    m = im2col_.rows();
    k = im2col_.columns();
    if (is_weight_gradient_) std::swap(m, k);
    // Only the FMA microkernel can use `copy_shared_rows`. The others need a full gather, which
    // pays only with many filters and a large window.
    if (!im2col_.can_share_rows() || (has_bf16_operands(launch_) && n * im2col_.columns() > 4096)) {
      microkernel = Microkernel::best(spec.simd, {m, n, k}, has_bf16_operands(launch_));
    }
    reads_lines_ = im2col_.can_share_rows() && microkernel.form() == Microkernel::Fma;
    const View& image = launch_.inputs[0];
    if (microkernel.is_narrow() && image.dtype == DType::BFloat16 && im2col_.channels % 2 == 0 &&
        image.offset % 2 == 0)
      pairs_.emplace(spec.simd, image, axes, batches, true);
  }

  Panel a_panel(const Frame& frame, int64_t group, Range row_range, Range depth_range,
                float* scratch) const override {
    const Range positions = is_weight_gradient_ ? depth_range : row_range;
    const Range taps = is_weight_gradient_ ? row_range : depth_range;
    Panel panel{Matrix::of_floats(scratch, positions.count, taps.count, taps.count)};
    if (reads_lines_) {
      panel = im2col_.copy_shared_rows(frame, positions, taps, scratch);
    } else if (pairs_) {
      pairs_->gather(frame, group, positions, {taps.first / 2, taps.count / 2}, scratch);
      panel.matrix.dtype = DType::BFloat16;
    } else {
      im2col_.gather(frame, group, positions, taps, scratch);
    }
    if (!is_weight_gradient_) return panel;
    return {panel.matrix.transposed(), {panel.places.depths, panel.places.rows}};
  }

  int64_t a_size(int64_t row_count, int64_t depth_count) const override {
    if (is_weight_gradient_) std::swap(row_count, depth_count);
    return reads_lines_ ? im2col_.size_of_lines(row_count, depth_count) : row_count * depth_count;
  }

  /// For the data gradient, each tap's weights are transposed.
  Matrix b_rows(const Frame& frame, int64_t group, int64_t first) const override {
    const View& view = launch_.inputs[1];
    const Rows found = (is_weight_gradient_ ? positions_ : taps_).from(first);
    const int64_t offset = found.index + group * (is_data_gradient_ ? im2col_.channels : n);
    return {view.dtype,
            advance(frame.at(view), offset, size_of(view.dtype)),
            {found.count, n, found.pitch, is_data_gradient_ ? view.shape.back() : 1},
            view.rounding};
  }

  Rows result(int64_t group, int64_t first) const override {
    const Rows found = (is_weight_gradient_ ? taps_ : positions_).from(first);
    return {found.index + group * n, std::max(found.pitch, batches * n), found.count};
  }

 private:
  const ir::Launch& launch_;
  bool is_weight_gradient_,
      is_data_gradient_;  // It is the weight gradient; it is the data gradient.
  const View& weight_;
  Im2col im2col_;
  Grid positions_, taps_;
  std::optional<Im2col> pairs_;  // Gathers bf16 as it is, without widening it.
  bool reads_lines_;             // A comes from `copy_shared_rows`.
};

/// The estimated cost, in multiplications, of one GEMM for each combination of `phases`. Each GEMM
/// packs its operands again (kPacking per element), and has a fixed overhead (kProduct).
double cost_of(const ir::Launch& launch, const Phases& phases) {
  constexpr double kPacking = 32, kProduct = 5e5;
  double products = 1, positions = 1, taps = 1, both = 1;
  for (const std::vector<AxisGeometry>& pieces : phases) {
    const auto sum = [&](const auto& measure) {
      double total = 0;
      for (const AxisGeometry& piece : pieces) total += static_cast<double>(measure(piece));
      return total;
    };
    products *= static_cast<double>(pieces.size());
    positions *= sum([](const AxisGeometry& piece) { return piece.count; });
    taps *= sum([](const AxisGeometry& piece) { return piece.taps; });
    both *= sum([](const AxisGeometry& piece) { return piece.count * piece.taps; });
  }
  const auto samples = static_cast<double>(launch.inputs[0].shape[0]);
  const int64_t channels =
      launch.inputs[0].shape.back() / std::get<ir::Window>(launch.attributes).groups;
  const auto filters = static_cast<double>(launch.product.shape.back());
  return filters * (static_cast<double>(channels) * (samples * both + kPacking * taps) +
                    kPacking * samples * positions) +
         kProduct * products;
}

/// Where windows cover much padding, as on a small image, cuts an axis into pieces that read none,
/// if that saves an estimated 8%. Each element of the result must stay within one GEMM, so a weight
/// gradient is cut by taps, and the other passes by positions.
Phases cheapest_phases(const ir::Launch& launch, const Phases& whole) {
  Phases best = whole;
  for (size_t axis = 0; axis < best.size(); ++axis) {
    Phases trial = best;
    trial[axis].clear();
    for (const AxisGeometry& phase : whole[axis]) {
      const bool by_taps = launch.op == Op::ConvWeightGrad;
      for (const AxisGeometry& piece : (by_taps ? phase.exchanged() : phase).without_padding())
        trial[axis].push_back(by_taps ? piece.exchanged() : piece);
    }
    if (cost_of(launch, trial) < 0.92 * cost_of(launch, best)) best = std::move(trial);
  }
  return best;
}

}  // namespace

std::unique_ptr<GemmOperands> im2col_gemm(const KernelSpec& spec, const ConvGeometry& geometry,
                                          const std::array<AxisGeometry, 3>& axes) {
  return std::make_unique<Im2colGemm>(spec, geometry, axes);
}

Gemms im2col_gemms(const KernelSpec& spec) {
  const ConvGeometry geometry = geometry_of(spec.launch);
  Gemms products;
  for (const auto& axes : combinations(cheapest_phases(spec.launch, geometry.phases)))
    products.push_back(im2col_gemm(spec, geometry, axes));
  return products;
}

}  // namespace onnxgrad::cpu
