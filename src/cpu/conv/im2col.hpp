// What a convolution's windows see, as a matrix of which only one block exists at a time.
#pragma once

#include "cpu/conv/geometry.hpp"
#include "cpu/gemm/gemm.hpp"

namespace onnxgrad::cpu {

/// One row for each position of a phase, and one column for each tap and channel of a group.
class Im2col {
 public:
  /// With `in_pairs`, two neighbouring channels of bfloat16 count as one float, and are only moved.
  Im2col(const Simd& simd, const ir::View& image, const std::array<AxisGeometry, 3>& geometries,
         int64_t groups, bool in_pairs = false);

  int64_t rows() const { return image_.shape[0] * axes[0].count * axes[1].count * axes[2].count; }
  int64_t columns() const { return axes[0].taps * axes[1].taps * line_width(); }

  struct Position {
    int64_t sample, depth, height, width;
  };
  Position position_of(int64_t row) const {
    const auto [line, width] = divide(row, axes[2].count);
    const auto [plane, height] = divide(line, axes[1].count);
    const auto [sample, depth] = divide(plane, axes[0].count);
    return {sample, depth, height, width};
  }

  /// Writes a block of the matrix, without gaps.
  void gather(const Frame& frame, int64_t group, Range rows, Range columns, float* values) const;

  /// Writes a block as a left operand for AMX. Its columns are of one tap, or of taps that adjoin.
  /// Rows beyond the last are zero.
  void pack(const Frame& frame, int64_t group, Range rows, Range columns,
            const Microkernel& microkernel, float* packed, int64_t pitch) const;

  /// With few channels, a window's lines are too short to copy one by one.
  bool suits_lines() const { return !column_places_.empty(); }
  /// Writes only the padded stretches of the image's lines under a block, which its rows share.
  Panel lay_lines(const Frame& frame, Range rows, Range columns, float* scratch) const;
  /// The floats of scratch for such a block.
  int64_t size_of_lines(int64_t rows, int64_t columns) const;

  const std::array<AxisGeometry, 3> axes;
  const int64_t channels;

 private:
  int64_t line_width() const { return axes[2].taps * channels; }
  /// The elements of a line that this many neighbouring windows cover.
  int64_t stretch_under(int64_t positions) const;
  /// The line of the image that one line of the window reads. Null in the padding.
  const void* source_line(const void* data, const Position& at, int64_t line) const;
  void gather_line(const void* line, Range widths, Range part, float* values, int64_t pitch) const;

  const Simd& simd_;
  const ir::View& image_;
  DType dtype_;
  int64_t spacing_;  // Of pixels.
  int64_t stretch_positions_, stretch_pitch_;
  std::vector<int32_t> column_places_;
};

/// The product for some of a convolution's positions and taps.
std::unique_ptr<GemmOperands> im2col_gemm(const KernelSpec& spec, const ConvGeometry& geometry,
                                          const std::array<AxisGeometry, 3>& axes);

}  // namespace onnxgrad::cpu
