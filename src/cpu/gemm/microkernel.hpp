// The forms in which the CPU multiplies matrices, and how each wants its operands.
#pragma once

#include "core/convert.hpp"
#include "cpu/kernels.hpp"

namespace onnxgrad::cpu {

struct Matrix {
  DType dtype;
  const void* data;
  Block block;
  DType rounding = DType::Undefined;  // Of each element, as it is read.
  bool is_cached = false;             // It lies in scratch, where no stride is slow.

  static Matrix of_floats(const float* data, int64_t rows, int64_t columns, int64_t pitch) {
    return {DType::Float32, data, {rows, columns, pitch, 1}, DType::Undefined, true};
  }
  Matrix part(Range rows, Range columns) const {
    const int64_t offset = rows.first * block.row_stride + columns.first * block.column_stride;
    return {dtype,
            advance(data, offset, size_of(dtype)),
            {rows.count, columns.count, block.row_stride, block.column_stride},
            rounding,
            is_cached};
  }
  Matrix transposed() const {
    return {dtype,
            data,
            {block.columns, block.rows, block.column_stride, block.row_stride},
            rounding,
            is_cached};
  }
  /// Adds its elements, unless they lie scattered.
  void prefetch(Prefetcher& prefetcher, Prefetcher::Use use = Prefetcher::Read) const;
};

struct Extent {
  int64_t m, n, k;
  bool is_right_kept = false;  // Packed once for many products.
};

class Microkernel {
 public:
  enum Form : uint8_t {
    Fma,
    Bf16Dot,   // Of bfloat16, in vectors.
    AmxBf16,   // Of bfloat16, on AMX.
    AmxBf16x3  // On AMX, with three bfloat16 for each float32.
  };

  explicit Microkernel(const Simd& simd, Form form = Fma) : simd_(&simd), form_(form) {}
  /// The fastest. `is_narrow` says that bfloat16 serves for both operands.
  static Microkernel best(const Simd& simd, const Extent& extent, bool is_narrow);

  const Simd& simd() const { return *simd_; }
  Form form() const { return form_; }
  bool uses_amx() const { return form_ >= AmxBf16; }
  bool is_narrow() const { return form_ == Bf16Dot || form_ == AmxBf16; }
  /// Whether it has room for a job's `prefetcher`.
  bool prefetches() const { return form_ != AmxBf16; }
  /// It works in multiples of these.
  int64_t mr() const { return uses_amx() ? 2 * Amx::kSide : 6; }
  int64_t nr() const { return uses_amx() ? 2 * Amx::kSide : simd_->panel_columns; }
  int64_t kr() const { return uses_amx() ? Amx::kDepth : form_ == Bf16Dot ? 2 : 1; }

  double macs_per_cycle() const;
  /// For each element.
  double packing_cycles() const { return form_ == AmxBf16x3 ? 0.55 : 0.1; }
  /// Roughly, with the packing.
  double cycles(const Extent& extent) const;

  /// In floats. A packed right operand's columns from `columns` on start at the second, if that
  /// is a multiple of their step.
  int64_t left_size(int64_t rows, int64_t depth) const;
  int64_t right_size(int64_t depth, int64_t columns) const;

  /// The floats that one line of this depth takes, and a good distance between such lines.
  int64_t packed_depth(int64_t depth) const;
  int64_t left_pitch(int64_t depth) const;

  /// As floats without gaps.
  Matrix load(const Matrix& matrix, float* values) const;
  /// Only for tiles.
  void pack_left(const Matrix& matrix, float* packed, int64_t pitch) const;
  /// Makes `matrix` the left operand of `job`, and packs it into `scratch` if need be.
  void set_left(const Matrix& matrix, float* scratch, MicrokernelArgs& job) const;
  /// Writes `matrix` as the rows from `first` on, a multiple of their step, of a right operand of
  /// `depth` rows.
  void pack_right(const Matrix& matrix, int64_t first, int64_t depth, float* packed) const;
  /// Makes a packed operand the right one of `job`.
  void set_right(const float* packed, int64_t depth, MicrokernelArgs& job) const;
  void multiply(const MicrokernelArgs& job) const;

 private:
  int terms() const { return form_ == AmxBf16x3 ? 3 : 1; }
  bool is_read_by_amx(const Matrix& matrix) const;

  const Simd* simd_;
  Form form_;
};

/// Whether both operands of a product are exact as bfloat16.
bool is_narrow_product(const ir::Launch& launch);

}  // namespace onnxgrad::cpu
