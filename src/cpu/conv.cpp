// Convolution as a product with the matrix of patches.
#include "core/convert.hpp"
#include "cpu/patches.hpp"

namespace onnxgrad::cpu {
namespace {

using ir::Op;
using ir::View;

/// A group's columns of a row-major tensor, whose other axes count as one.
Matrix group_columns(const Frame& frame, const View& view, int64_t group, int64_t columns,
                     int64_t first) {
  const int64_t pitch = view.shape.back();
  return {view.dtype,
          advance(frame.at(view), first * pitch + group * columns, size_of(view.dtype)),
          {view.size() / pitch - first, columns, pitch, 1},
          view.rounding};
}

/// The patches of operand 0 meet operand 1, in one product for each group.
class PatchProduct : public Operands {
 public:
  PatchProduct(const Setting& setting, const std::array<AxisSweep, 3>& axes)
      : Operands(setting.simd),
        step_(setting.step),
        patches_(setting.simd, step_.inputs[0], axes,
                 std::get<ir::Window>(step_.attributes).groups) {
    batches = std::get<ir::Window>(step_.attributes).groups;
    columns = step_.product.shape.back() / batches;
    rows = patches_.rows();
    depth = patches_.columns();
    if (step_.op == Op::ConvWeightGrad) std::swap(rows, depth);
    // All but floats must be gathered, which takes many filters and a long window to pay for.
    if (!patches_.suits_lines() ||
        (is_narrow_product(step_) && columns * patches_.columns() > 4096)) {
      multiplier = Multiplier::best(setting.simd, {rows, columns, depth}, is_narrow_product(step_));
    }
    reads_lines_ = patches_.suits_lines() && multiplier.form() == Multiplier::Floats;
    const View& image = step_.inputs[0];
    // The rows of a weight gradient's tasks are even only with tiles.
    if (multiplier.is_narrow() && (multiplier.has_tiles() || step_.op != Op::ConvWeightGrad) &&
        image.dtype == DType::BFloat16 && patches_.channels % 2 == 0 && image.offset % 2 == 0)
      pairs_.emplace(setting.simd, image, axes, batches, true);
  }

  Panel left(const Frame& frame, int64_t group, Range row_range, Range depth_range,
             float* scratch) const override {
    const bool transposes = step_.op == Op::ConvWeightGrad;
    const Range positions = transposes ? depth_range : row_range;
    const Range taps = transposes ? row_range : depth_range;
    Panel panel{Matrix::of_floats(scratch, positions.count, taps.count, taps.count)};
    if (reads_lines_) {
      panel = patches_.lay_lines(frame, positions, taps, scratch);
    } else if (pairs_) {
      pairs_->gather(frame, group, positions, {taps.first / 2, taps.count / 2}, scratch);
      panel.matrix.dtype = DType::BFloat16;
    } else {
      patches_.gather(frame, group, positions, taps, scratch);
    }
    if (!transposes) return panel;
    return {panel.matrix.transposed(), {panel.places.depths, panel.places.rows}};
  }

  int64_t left_size(int64_t row_count, int64_t depth_count) const override {
    if (step_.op == Op::ConvWeightGrad) std::swap(row_count, depth_count);
    return reads_lines_ ? patches_.size_of_lines(row_count, depth_count) : row_count * depth_count;
  }

  Matrix right(const Frame& frame, int64_t group, int64_t first) const override {
    return group_columns(frame, step_.inputs[1], group, columns, first);
  }

  Rows result(int64_t group, int64_t first) const override {
    const int64_t pitch = batches * columns;
    return {first * pitch + group * columns, pitch, rows - first};
  }

 protected:
  const ir::Step& step_;
  Patches patches_;
  std::optional<Patches> pairs_;
  bool reads_lines_;
};

/// One phase of the data gradient: each of its taps brings its own weights, transposed.
class TransposedProduct : public PatchProduct {
 public:
  TransposedProduct(const Setting& setting, const Sweep& sweep,
                    const std::array<AxisSweep, 3>& axes)
      : PatchProduct(setting, axes), sweep_(sweep) {}

  Matrix right(const Frame& frame, int64_t group, int64_t first) const override {
    const auto& [planes, lines, widths] = patches_.axes;
    const View& weight = step_.inputs[1];
    const int64_t filters = patches_.channels;
    const int64_t tap = first / filters;
    const int64_t line = tap / widths.taps;
    const int64_t number =
        sweep_.tap_number(planes.window_tap(line / lines.taps), lines.window_tap(line % lines.taps),
                          widths.window_tap(tap % widths.taps));
    const int64_t pitch = weight.shape.back();
    const int64_t offset = number * columns * pitch + group * filters + first % filters;
    return {weight.dtype,
            advance(frame.at(weight), offset, size_of(weight.dtype)),
            {filters - first % filters, columns, 1, pitch},
            weight.rounding};
  }

  Rows result(int64_t group, int64_t first) const override {
    const auto& [planes, lines, widths] = patches_.axes;
    if (planes.step * lines.step * widths.step == 1) return PatchProduct::result(group, first);
    const Patches::Position at = patches_.position_of(first);
    const int64_t plane = at.sample * sweep_.result[0] + planes.first + at.depth * planes.step;
    const int64_t line = plane * sweep_.result[1] + lines.first + at.height * lines.step;
    const int64_t position = line * sweep_.result[2] + widths.first + at.width * widths.step;
    const int64_t pitch = batches * columns;
    return {position * pitch + group * columns, widths.step * pitch, widths.count - at.width};
  }

 private:
  Sweep sweep_;
};

}  // namespace

std::unique_ptr<Kernel> conv_kernel(const Setting& setting) {
  const ir::Step& step = setting.step;
  const Sweep sweep(std::get<ir::Window>(step.attributes), step.inputs[0].shape,
                    swept_by(step).shape, step.op == Op::ConvDataGrad);
  std::vector<std::unique_ptr<Operands>> products;
  for (const AxisSweep& planes : sweep.phases[0]) {
    for (const AxisSweep& lines : sweep.phases[1]) {
      for (const AxisSweep& widths : sweep.phases[2]) {
        const std::array axes{planes, lines, widths};
        products.push_back(step.op == Op::ConvDataGrad
                               ? std::make_unique<TransposedProduct>(setting, sweep, axes)
                               : std::make_unique<PatchProduct>(setting, axes));
      }
    }
  }
  return gemm_kernel(setting, std::move(products));
}

}  // namespace onnxgrad::cpu
