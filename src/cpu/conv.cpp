// Convolution as products with matrices of patches.
#include "core/convert.hpp"
#include "cpu/patches.hpp"
#include "cpu/view_walk.hpp"

namespace onnxgrad::cpu {
namespace {

using ir::Op;
using ir::View;

/// Some rows of a tensor, which lie on a grid of four axes.
class Grid {
 public:
  Grid(int64_t offset, Shape shape, Strides strides)
      : offset_(offset),
        view_(ir::coalesced({-1, 0, DType::Undefined, std::move(shape), std::move(strides)},
                            {0, 1, 2, 3})) {}

  /// Those from number `first` on, as far as they ascend evenly.
  Rows from(int64_t first) const {
    const int64_t pitch = view_.strides.back(), length = view_.shape.back();
    return {offset_ + offset_of(view_, first, view_.shape.size()), std::abs(pitch),
            pitch > 0 ? length - divide(first, length).rest : 1};
  }

 private:
  int64_t offset_;
  View view_;
};

/// In an image of `sweep`'s result.
Grid grid_of_positions(const View& image, const Sweep& sweep,
                       const std::array<AxisSweep, 3>& axes) {
  const auto& [planes, lines, widths] = axes;
  const int64_t pixel = image.shape.back(), line = pixel * sweep.result[2];
  const int64_t plane = line * sweep.result[1];
  return {planes.first * plane + lines.first * line + widths.first * pixel,
          {image.shape[0], planes.count, lines.count, widths.count},
          {plane * sweep.result[0], planes.step * plane, lines.step * line, widths.step * pixel}};
}

/// In a weight, with `channels` rows for each tap, which lie `spacing` apart.
Grid grid_of_taps(const View& weight, const Sweep& sweep, const std::array<AxisSweep, 3>& axes,
                  int64_t channels, int64_t spacing) {
  const auto& [planes, lines, widths] = axes;
  const int64_t tap = weight.shape.end()[-2] * weight.shape.back();
  return {sweep.tap_number(planes.first_tap, lines.first_tap, widths.first_tap) * tap,
          {planes.taps, lines.taps, widths.taps, channels},
          {sweep.tap_number(planes.tap_step, 0, 0) * tap,
           sweep.tap_number(0, lines.tap_step, 0) * tap, widths.tap_step * tap, spacing}};
}

/// Some positions and taps of operand 0's patches meet operand 1, in one product for each group.
class PatchProduct : public Operands {
 public:
  PatchProduct(const Setting& setting, const Sweep& sweep, const std::array<AxisSweep, 3>& axes)
      : Operands(setting.simd),
        step_(setting.step),
        transposes_(step_.op == Op::ConvWeightGrad),
        turns_(step_.op == Op::ConvDataGrad),
        weight_(transposes_ ? step_.product : step_.inputs[1]),
        patches_(setting.simd, step_.inputs[0], axes,
                 std::get<ir::Window>(step_.attributes).groups),
        positions_(grid_of_positions(swept_by(step_), sweep, axes)),
        taps_(grid_of_taps(weight_, sweep, axes, patches_.channels,
                           turns_ ? 1 : weight_.shape.back())) {
    batches = std::get<ir::Window>(step_.attributes).groups;
    columns = step_.product.shape.back() / batches;
    rows = patches_.rows();
    depth = patches_.columns();
    if (transposes_) std::swap(rows, depth);
    // All but floats must be gathered, which takes many filters and a long window to pay for.
    if (!patches_.suits_lines() ||
        (is_narrow_product(step_) && columns * patches_.columns() > 4096)) {
      multiplier = Multiplier::best(setting.simd, {rows, columns, depth}, is_narrow_product(step_));
    }
    reads_lines_ = patches_.suits_lines() && multiplier.form() == Multiplier::Floats;
    const View& image = step_.inputs[0];
    if (multiplier.is_narrow() && image.dtype == DType::BFloat16 && patches_.channels % 2 == 0 &&
        image.offset % 2 == 0)
      pairs_.emplace(setting.simd, image, axes, batches, true);
  }

  Panel left(const Frame& frame, int64_t group, Range row_range, Range depth_range,
             float* scratch) const override {
    const Range positions = transposes_ ? depth_range : row_range;
    const Range taps = transposes_ ? row_range : depth_range;
    Panel panel{Matrix::of_floats(scratch, positions.count, taps.count, taps.count)};
    if (reads_lines_) {
      panel = patches_.lay_lines(frame, positions, taps, scratch);
    } else if (pairs_) {
      pairs_->gather(frame, group, positions, {taps.first / 2, taps.count / 2}, scratch);
      panel.matrix.dtype = DType::BFloat16;
    } else {
      patches_.gather(frame, group, positions, taps, scratch);
    }
    if (!transposes_) return panel;
    return {panel.matrix.transposed(), {panel.places.depths, panel.places.rows}};
  }

  int64_t left_size(int64_t row_count, int64_t depth_count) const override {
    if (transposes_) std::swap(row_count, depth_count);
    return reads_lines_ ? patches_.size_of_lines(row_count, depth_count) : row_count * depth_count;
  }

  /// For the data gradient, each tap's weights are transposed.
  Matrix right(const Frame& frame, int64_t group, int64_t first) const override {
    const View& view = step_.inputs[1];
    const Rows found = (transposes_ ? positions_ : taps_).from(first);
    const int64_t offset = found.index + group * (turns_ ? patches_.channels : columns);
    return {view.dtype,
            advance(frame.at(view), offset, size_of(view.dtype)),
            {found.count, columns, found.pitch, turns_ ? view.shape.back() : 1},
            view.rounding};
  }

  Rows result(int64_t group, int64_t first) const override {
    const Rows found = (transposes_ ? taps_ : positions_).from(first);
    return {found.index + group * columns, std::max(found.pitch, batches * columns), found.count};
  }

 private:
  const ir::Step& step_;
  bool transposes_, turns_;  // It is the weight's gradient, or the data's.
  const View& weight_;
  Patches patches_;
  Grid positions_, taps_;
  std::optional<Patches> pairs_;
  bool reads_lines_;
};

/// Roughly, in multiplications. Each product packs its operands anew.
double cost_of(const ir::Step& step, const Phases& phases) {
  constexpr double kPacking = 32, kProduct = 5e5;
  double products = 1, positions = 1, taps = 1, both = 1;
  for (const std::vector<AxisSweep>& pieces : phases) {
    const auto sum = [&](const auto& measure) {
      double total = 0;
      for (const AxisSweep& piece : pieces) total += static_cast<double>(measure(piece));
      return total;
    };
    products *= static_cast<double>(pieces.size());
    positions *= sum([](const AxisSweep& piece) { return piece.count; });
    taps *= sum([](const AxisSweep& piece) { return piece.taps; });
    both *= sum([](const AxisSweep& piece) { return piece.count * piece.taps; });
  }
  const auto samples = static_cast<double>(step.inputs[0].shape[0]);
  const int64_t channels =
      step.inputs[0].shape.back() / std::get<ir::Window>(step.attributes).groups;
  const auto filters = static_cast<double>(step.product.shape.back());
  return filters * (static_cast<double>(channels) * (samples * both + kPacking * taps) +
                    kPacking * samples * positions) +
         kProduct * products;
}

/// Where a window sees much padding, as over a small image, an axis is cut into pieces that see
/// none. Each element of the result stays in one product.
Phases cheapest_phases(const ir::Step& step, const Phases& whole) {
  Phases best = whole;
  for (size_t axis = 0; axis < best.size(); ++axis) {
    Phases trial = best;
    trial[axis].clear();
    for (const AxisSweep& phase : whole[axis]) {
      const bool by_taps = step.op == Op::ConvWeightGrad;
      for (const AxisSweep& piece : (by_taps ? phase.exchanged() : phase).without_padding())
        trial[axis].push_back(by_taps ? piece.exchanged() : piece);
    }
    if (cost_of(step, trial) < 0.92 * cost_of(step, best)) best = std::move(trial);
  }
  return best;
}

}  // namespace

std::unique_ptr<Operands> patch_product(const Setting& setting, const Sweep& sweep,
                                        const std::array<AxisSweep, 3>& axes) {
  return std::make_unique<PatchProduct>(setting, sweep, axes);
}

Products conv_products(const Setting& setting) {
  const Sweep sweep = sweep_of(setting.step);
  Products products;
  for (const auto& axes : combinations(cheapest_phases(setting.step, sweep.phases)))
    products.push_back(patch_product(setting, sweep, axes));
  return products;
}

}  // namespace onnxgrad::cpu
