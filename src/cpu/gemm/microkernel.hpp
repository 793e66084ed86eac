// The GEMM microkernels behind one interface: their register tiles, their estimated costs, and how
// each needs A ("left") and B ("right") packed. The inner loops themselves are in cpu/simd.
// Packed buffers are typed and measured in floats, even where each holds a pair of bf16.
#pragma once

#include "core/convert.hpp"
#include "cpu/kernels.hpp"

namespace onnxgrad::cpu {

/// A strided 2-D view of memory.
struct Matrix {
  DType dtype;
  const void* data;
  Block block;
  DType rounding = DType::Undefined;  // If set, elements are rounded to this type as they are read.
  bool is_cached = false;             // It is in scratch, and so in cache, where no stride is slow.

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
  /// Queues it for prefetching, unless neither its rows nor its columns are contiguous.
  void prefetch(Prefetcher& prefetcher, Prefetcher::Use use = Prefetcher::Read) const;
};

/// The size of a GEMM, for estimating its cost.
struct Extent {
  int64_t m, n, k;
  bool is_b_kept = false;  // B is packed once for many GEMMs, so packing it is not counted.
};

class Microkernel {
 public:
  enum Form : uint8_t {
    Fma,       // Vector fused multiply-add in float32.
    Bf16Dot,   // Vector dot products of bf16 pairs (AVX512-BF16).
    AmxBf16,   // AMX tiles of bf16.
    AmxBf16x3  // AMX, with each float32 split into a sum of three bf16.
  };

  explicit Microkernel(const Simd& simd, Form form = Fma) : simd_(&simd), form_(form) {}
  /// The form with the lowest estimated cost. `is_narrow` says that both operands may be multiplied
  /// as bf16.
  static Microkernel best(const Simd& simd, const Extent& extent, bool is_narrow);

  const Simd& simd() const { return *simd_; }
  Form form() const { return form_; }
  bool uses_amx() const { return form_ >= AmxBf16; }
  bool is_narrow() const { return form_ == Bf16Dot || form_ == AmxBf16; }
  /// Whether it prefetches for a job's `prefetcher`. In plain bf16, AMX's tile loads leave no room
  /// for that.
  bool prefetches() const { return form_ != AmxBf16; }
  /// The register tile is MR x NR, and K is consumed KR elements at a time.
  int64_t mr() const { return uses_amx() ? 2 * Amx::kSide : 6; }
  int64_t nr() const { return uses_amx() ? 2 * Amx::kSide : simd_->panel_columns; }
  int64_t kr() const { return uses_amx() ? Amx::kDepth : form_ == Bf16Dot ? 2 : 1; }

  double macs_per_cycle() const;
  /// Cycles to pack one element.
  double packing_cycles() const { return form_ == AmxBf16x3 ? 0.55 : 0.1; }
  /// Estimated cycles for a whole GEMM, packing included.
  double cycles(const Extent& extent) const;

  /// The sizes of packed A[rows, depth] and B[depth, columns], in floats. If `columns` is a
  /// multiple of the panel width, `b_size` is also the offset of that column in a wider packed
  /// B.
  int64_t a_size(int64_t rows, int64_t depth) const;
  int64_t b_size(int64_t depth, int64_t columns) const;

  /// The floats that `depth` elements along K take once packed, and a row stride for packed A that
  /// avoids cache set conflicts.
  int64_t packed_depth(int64_t depth) const;
  int64_t a_pitch(int64_t depth) const;

  /// Copies `matrix` to `values` as contiguous row-major float32, with its rounding applied.
  Matrix load(const Matrix& matrix, float* values) const;
  /// Packs A into rows with stride `pitch`. Only for the AMX forms.
  void pack_a(const Matrix& matrix, float* packed, int64_t pitch) const;
  /// Makes `matrix` the A of `job`, and packs it into `scratch` unless it can be read in place.
  void set_a(const Matrix& matrix, float* scratch, MicrokernelArgs& job) const;
  /// Packs `matrix` as the rows from `first` on of a B with `depth` rows in all. `first` must be a
  /// multiple of KR.
  void pack_b(const Matrix& matrix, int64_t first, int64_t depth, float* packed) const;
  /// Makes a block that was packed with `depth` rows the B of `job`.
  void set_b(const float* packed, int64_t depth, MicrokernelArgs& job) const;
  void multiply(const MicrokernelArgs& job) const;

 private:
  /// How many bf16 represent one element on AMX.
  int terms() const { return form_ == AmxBf16x3 ? 3 : 1; }
  /// Whether AMX's packing routines can read it directly, with no conversion first.
  bool is_read_by_amx(const Matrix& matrix) const;

  const Simd* simd_;
  Form form_;
};

/// Whether both operands of a matmul or convolution are exactly representable in bf16.
bool has_bf16_operands(const ir::Launch& launch);

}  // namespace onnxgrad::cpu
