// The cache-blocked, threaded GEMM, C[M, N] = A[M, K] * B[K, N], in the style of GotoBLAS and BLIS.
// A task packs a block of B to stay in L2, multiplies MC x KC blocks of A by it, and hands each
// finished block of C to the epilogue. Matmul and im2col convolution share this driver, and differ
// only in their GemmOperands. In names, "left" is A, "right" is B, and "depth" is K.
#pragma once

#include "cpu/gemm/microkernel.hpp"

namespace onnxgrad::cpu {

/// A block of A. If `places` is set, which only the FMA microkernel supports, elements are found
/// through those offset tables, and the matrix's strides are ignored.
struct Panel {
  Matrix matrix;
  OffsetTables places{};
};

/// `count` rows of C with row stride `pitch`. The first starts at `index` in the epilogue's linear
/// index space.
struct Rows {
  int64_t index, pitch, count;
};

/// Describes `batches` GEMMs of A[m, k] by B[k, n]: where blocks of A and B are found, and where
/// rows of C go.
class GemmOperands {
 public:
  explicit GemmOperands(const Simd& simd) : microkernel(simd) {}
  virtual ~GemmOperands() = default;
  /// Returns a block of A, either in place or built in `scratch`, which holds `a_size` floats.
  virtual Panel a_panel(const Frame& frame, int64_t batch, Range row_range, Range depth_range,
                        float* scratch) const = 0;
  virtual int64_t a_size(int64_t /*row_count*/, int64_t /*depth_count*/) const { return 0; }
  /// Queues for prefetching what `a_panel` will read for the same ranges, if that is known.
  virtual void prefetch_a(const Frame& /*frame*/, int64_t /*batch*/, Range /*row_range*/,
                          Range /*depth_range*/, Prefetcher& /*ahead*/) const {}
  /// The rows of B from `first` on, for as long as they keep one row stride.
  virtual Matrix b_rows(const Frame& frame, int64_t batch, int64_t first) const = 0;
  /// The rows of C from `first` on, for as long as they keep one row stride.
  virtual Rows result(int64_t batch, int64_t first) const = 0;

  /// B[lines, column_range], cut short where its rows stop being evenly spaced.
  Matrix b_block(const Frame& frame, int64_t batch, Range lines, Range column_range) const;
  /// Whether a block of B can be used without packing: it is laid out like a packed panel already,
  /// or M is so small that it is read only a few times. The limit on M is lower for a row stride
  /// that crowds into few cache sets.
  bool reads_in_place(const Matrix& matrix) const;
  /// Packs B[lines, column_range] for the microkernel `form`, as the rows from `first` on of a
  /// packed block with `packed_rows` rows in all.
  virtual void pack_b(const Frame& frame, int64_t batch, Range lines, Range column_range,
                      const Microkernel& form, int64_t first, int64_t packed_rows,
                      float* packed) const;

  Microkernel microkernel;
  int64_t batches = 1, m = 0, n = 0, k = 0;
  /// As in ir::Launch. Then `a_panel` and `b_rows` must be whole matrices in memory.
  bool has_spare_rows = false;
  int64_t row_grain = 1;  // Blocks of A are read fastest if they start at multiples of this.
};

using Gemms = std::vector<std::unique_ptr<GemmOperands>>;

/// The maximum of `measure` over `all`. It sizes scratch that consecutive GEMMs reuse.
template <class Each, class Measure>
int64_t largest(const std::vector<Each>& all, const Measure& measure) {
  int64_t result = 0;
  for (const Each& each : all) result = std::max(result, measure(each));
  return result;
}

/// The single, batched GEMM of a MatMul.
Gemms matmul_gemms(const KernelSpec& spec);
/// That of a QuantizedMatMul, and its kernel for a few rows in the forward pass.
Gemms quantized_gemms(const KernelSpec& spec);
std::unique_ptr<Kernel> nibble_dots_kernel(const KernelSpec& spec);
/// The im2col GEMMs of a convolution, its data gradient or its weight gradient.
Gemms im2col_gemms(const KernelSpec& spec);
/// A kernel that runs the GEMMs one after another. Together they cover the launch's result.
std::unique_ptr<Kernel> gemm_kernel(const KernelSpec& spec, Gemms products);

}  // namespace onnxgrad::cpu
