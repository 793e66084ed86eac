// im2col: a channels-last image seen as a matrix [positions, taps * channels], in which each row is
// what one window covers. The matrix is never stored whole. The GEMM asks for one block at a time,
// in one of three forms: `gather`, `pack` or `copy_shared_rows`. A "line" is a row of the image or
// of the window, along the last spatial axis.
#pragma once

#include "cpu/conv/geometry.hpp"
#include "cpu/gemm/gemm.hpp"

namespace onnxgrad::cpu {

/// The im2col matrix of one phase, with a row for each (sample, depth, height, width) and a column
/// for each (tap, channel) of one group.
class Im2col {
 public:
  /// With `in_pairs`, two neighbouring bf16 channels are treated as one float, and are copied
  /// without conversion.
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

  /// Writes a block of the matrix to `values`, as contiguous rows of floats.
  void gather(const Frame& frame, int64_t group, Range rows, Range columns, float* values) const;

  /// Writes a block as packed A for AMX, with row stride `pitch`. The columns must belong to one
  /// tap, or to taps that are adjacent in memory. Rows past the end of the matrix are zero.
  void pack(const Frame& frame, int64_t group, Range rows, Range columns,
            const Microkernel& microkernel, float* packed, int64_t pitch) const;

  /// Whether `copy_shared_rows` applies. It is for few channels, where a line of the window is too
  /// short to copy efficiently by itself.
  bool can_share_rows() const { return !column_places_.empty(); }
  /// Avoids im2col's duplication: copies only the zero-padded stretches of image lines under a
  /// block, which overlapping windows share. The microkernel finds element (i, j) through the
  /// returned offset tables, at rows[i] + depths[j].
  Panel copy_shared_rows(const Frame& frame, Range rows, Range columns, float* scratch) const;
  /// The floats of scratch that `copy_shared_rows` needs for a block of this size.
  int64_t size_of_lines(int64_t rows, int64_t columns) const;

  const std::array<AxisGeometry, 3> axes;
  const int64_t channels;  // Per group.

 private:
  int64_t line_width() const { return axes[2].taps * channels; }
  /// How many elements of an image line this many neighbouring windows cover.
  int64_t stretch_under(int64_t positions) const;
  /// The image line that line `line` of the window at `at` reads, or null if it lies in the
  /// padding.
  const void* source_line(const void* data, const Position& at, int64_t line) const;
  /// Writes the columns `part` of one window line, for the positions `widths`. Padding gives zeros.
  void gather_line(const void* line, Range widths, Range part, float* values, int64_t pitch) const;

  const Simd& simd_;
  const ir::View& image_;
  DType dtype_;
  int64_t spacing_;  // Elements from one pixel to the next.
  // For `copy_shared_rows`: the most windows in one stretch, the floats that a stretch takes, and
  // each column's offset. There are no offsets if it does not apply.
  int64_t stretch_positions_, stretch_pitch_;
  std::vector<int32_t> column_places_;
};

/// The GEMM for the positions and taps of a convolution that `axes` selects.
std::unique_ptr<GemmOperands> im2col_gemm(const KernelSpec& spec, const ConvGeometry& geometry,
                                          const std::array<AxisGeometry, 3>& axes);

}  // namespace onnxgrad::cpu
