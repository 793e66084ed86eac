// Convolution as a product with the matrix of patches, of which only one panel exists at a time.
#include "core/convert.hpp"
#include "cpu/gemm.hpp"
#include "cpu/sweep.hpp"

namespace onnxgrad::cpu {
namespace {

using ir::Op;
using ir::View;

/// One row for each position of a phase, and one column for each tap and channel of a group.
class Patches {
 public:
  Patches(const Simd& simd, const View& image, const std::array<AxisSweep, 3>& axes, int64_t groups)
      : axes(axes), channels(image.shape.back() / groups), simd_(simd), image_(image) {}

  int64_t rows() const { return image_.shape[0] * axes[0].count * axes[1].count * axes[2].count; }
  int64_t columns() const { return axes[0].taps * axes[1].taps * axes[2].taps * channels; }

  struct Position {
    int64_t sample, depth, height, width;
  };
  Position position_of(int64_t row) const {
    const int64_t line = row / axes[2].count;
    const int64_t plane = line / axes[1].count;
    return {plane / axes[0].count, plane % axes[0].count, line % axes[1].count,
            row % axes[2].count};
  }

  /// Writes a block of the matrix, without gaps.
  void gather(const Frame& frame, int64_t group, Range rows, Range columns, float* values) const {
    if (columns.count == 0) return;
    const int64_t line_width = axes[2].taps * channels;
    const int64_t first_line = columns.first / line_width;
    const void* data = advance(frame.at(image_), group * channels, size_of(image_.dtype));
    for (int64_t row = rows.first; row < rows.end();) {
      const Position at = position_of(row);
      const Range widths{at.width, std::min(axes[2].count - at.width, rows.end() - row)};
      for (int64_t line = first_line; line * line_width < columns.end(); ++line) {
        const int64_t start = std::max(columns.first, line * line_width);
        const Range part{start - line * line_width,
                         std::min(columns.end(), (line + 1) * line_width) - start};
        gather_line(source_line(data, at, line), widths, part, values + start - columns.first,
                    columns.count);
      }
      row += widths.count;
      values += widths.count * columns.count;
    }
  }

  /// With one channel and no stride, it is the matrix's columns that lie along the image's lines.
  bool is_read_by_columns() const { return image_.shape.back() == 1 && axes[2].stride == 1; }

  /// For such an image, writes the transpose of a block.
  void gather_columns(const Frame& frame, Range rows, Range columns, float* values) const {
    std::fill_n(values, rows.count * columns.count, 0.0F);
    const AxisSweep& axis = axes[2];
    for (int64_t done = 0, count = 0; done < rows.count; done += count) {
      const Position at = position_of(rows.first + done);
      count = std::min(axis.count - at.width, rows.count - done);
      for (int64_t column = columns.first; column < columns.end();) {
        const void* line = source_line(frame.at(image_), at, column / axis.taps);
        for (int64_t tap = column % axis.taps; tap < axis.taps && column < columns.end();
             ++tap, ++column) {
          const int64_t start = axis.source(at.width, tap);
          const int64_t first = std::max<int64_t>(start, 0),
                        end = std::min(start + count, axis.source_size);
          if (line == nullptr || first >= end) continue;
          simd_.load_block(
              image_.dtype, advance(line, first, size_of(image_.dtype)), {1, end - first, 0, 1},
              values + (column - columns.first) * rows.count + done + first - start, 0);
        }
      }
    }
  }

  const std::array<AxisSweep, 3> axes;
  const int64_t channels;

 private:
  /// The line of the image that one line of the window reads. Null in the padding.
  const void* source_line(const void* data, const Position& at, int64_t line) const {
    const int64_t depth = axes[0].source(at.depth, line / axes[1].taps);
    const int64_t height = axes[1].source(at.height, line % axes[1].taps);
    if (depth < 0 || depth >= axes[0].source_size || height < 0 || height >= axes[1].source_size) {
      return nullptr;
    }
    const int64_t index = (at.sample * axes[0].source_size + depth) * axes[1].source_size + height;
    return advance(data, index * axes[2].source_size * image_.shape.back(), size_of(image_.dtype));
  }

  void gather_line(const void* line, Range widths, Range part, float* values, int64_t pitch) const {
    static constexpr float kZero = 0;
    const AxisSweep& axis = axes[2];
    const int64_t spacing = image_.shape.back();
    const bool taps_adjoin = axis.dilation == 1 && channels == spacing;
    for (int64_t width = widths.first, count = 0; width < widths.end(); width += count) {
      count = (line != nullptr ? std::min(axis.next_change(width), widths.end()) : widths.end()) -
              width;
      const Range taps = line != nullptr ? axis.inside(width) : Range{0, 0};
      const int64_t low = std::clamp(taps.first * channels, part.first, part.end());
      const int64_t high = std::clamp(taps.end() * channels, low, part.end());
      float* target = values + (width - widths.first) * pitch - part.first;
      for (const Range gap :
           {Range{part.first, low - part.first}, Range{high, part.end() - high}}) {
        if (gap.count == 0) continue;
        simd_.load_block(DType::Float32, &kZero, {count, gap.count, 0, 0}, target + gap.first,
                         pitch);
      }
      for (int64_t column = low, length = 0; column < high; column += length) {
        const int64_t tap = taps_adjoin ? 0 : column / channels;
        length = (taps_adjoin ? high : std::min(high, (tap + 1) * channels)) - column;
        const int64_t offset = axis.source(width, tap) * spacing + column - tap * channels;
        simd_.load_block(image_.dtype, advance(line, offset, size_of(image_.dtype)),
                         {count, length, axis.stride * spacing, 1}, target + column, pitch);
      }
    }
  }

  const Simd& simd_;
  const View& image_;
};

/// A group's columns of a row-major tensor, whose other axes count as one.
Matrix group_columns(const Frame& frame, const View& view, int64_t group, int64_t columns,
                     int64_t first) {
  const int64_t pitch = view.shape.back();
  return {view.dtype,
          advance(frame.at(view), first * pitch + group * columns, size_of(view.dtype)),
          {view.size() / pitch - first, columns, pitch, 1}};
}

/// The patches of operand 0 meet operand 1, in one product for each group.
class PatchProduct : public Operands {
 public:
  PatchProduct(const Setting& setting, const std::array<AxisSweep, 3>& axes)
      : step_(setting.step),
        patches_(setting.simd, step_.inputs[0], axes,
                 std::get<ir::Window>(step_.attributes).groups) {
    batches = std::get<ir::Window>(step_.attributes).groups;
    columns = step_.product.shape.back() / batches;
    rows = patches_.rows();
    depth = patches_.columns();
    if (step_.op == Op::ConvWeightGrad) std::swap(rows, depth);
    in_pairs = multiplies_pairs(setting);
    right_rounding = step_.inputs[1].rounding;
  }

  Panel left(const Frame& frame, int64_t group, Range row_range, Range depth_range,
             float* scratch) const override {
    const bool transposes = step_.op == Op::ConvWeightGrad;
    const Range positions = transposes ? depth_range : row_range;
    const Range taps = transposes ? row_range : depth_range;
    const bool by_columns = patches_.is_read_by_columns();
    by_columns ? patches_.gather_columns(frame, positions, taps, scratch)
               : patches_.gather(frame, group, positions, taps, scratch);
    return transposes != by_columns ? Panel{scratch, 1, row_range.count}
                                    : Panel{scratch, depth_range.count, 1};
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
};

/// One phase of the data gradient: each of its taps brings its own weights, transposed.
class TransposedProduct : public PatchProduct {
 public:
  TransposedProduct(const Setting& setting, const Sweep& sweep,
                    const std::array<AxisSweep, 3>& axes)
      : PatchProduct(setting, axes), sweep_(sweep) {
    in_pairs = in_pairs && patches_.channels % 2 == 0;  // No pair may span two taps.
  }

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
            {filters - first % filters, columns, 1, pitch}};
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
  const View& positions = step.op == Op::ConvWeightGrad ? step.inputs[1] : step.product;
  const Sweep sweep(std::get<ir::Window>(step.attributes), step.inputs[0].shape, positions.shape,
                    step.op == Op::ConvDataGrad);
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
