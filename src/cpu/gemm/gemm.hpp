// The blocked, threaded matrix product. Matmul and convolution differ only in their operands.
#pragma once

#include "cpu/gemm/microkernel.hpp"

namespace onnxgrad::cpu {

/// Some of the left operand. With places, which only floats take, its strides mean nothing.
struct Panel {
  Matrix matrix;
  Places places{};
};

/// Evenly spaced rows of the result, as indices of the step's expression.
struct Rows {
  int64_t index, pitch, count;
};

/// `batches` products of [rows, depth] by [depth, columns].
class GemmOperands {
 public:
  explicit GemmOperands(const Simd& simd) : microkernel(simd) {}
  virtual ~GemmOperands() = default;
  /// May use `scratch`, which has room for `left_size`.
  virtual Panel left(const Frame& frame, int64_t batch, Range row_range, Range depth_range,
                     float* scratch) const = 0;
  virtual int64_t left_size(int64_t /*row_count*/, int64_t /*depth_count*/) const { return 0; }
  /// Adds what `left` will read for the same ranges, if it can tell.
  virtual void prefetch_left(const Frame& /*frame*/, int64_t /*batch*/, Range /*row_range*/,
                             Range /*depth_range*/, Prefetcher& /*ahead*/) const {}
  /// The rows of the right operand from `first` on, as far as they are evenly spaced.
  virtual Matrix right(const Frame& frame, int64_t batch, int64_t first) const = 0;
  /// The rows of the result from `first` on, as far as they are evenly spaced.
  virtual Rows result(int64_t batch, int64_t first) const = 0;

  /// Some of the right operand, as far as its rows are evenly spaced.
  Matrix right_block(const Frame& frame, int64_t batch, Range lines, Range column_range) const;
  /// Whether some of the right operand needs no packing: its rows are packed already, or are used
  /// only a few times and share few cache sets.
  bool reads_in_place(const Matrix& matrix) const;
  /// Packs some of the right operand for `form`, as the rows from `first` on of `packed_rows`.
  void pack_right(const Frame& frame, int64_t batch, Range lines, Range column_range,
                  const Microkernel& form, int64_t first, int64_t packed_rows, float* packed) const;

  Microkernel microkernel;
  int64_t batches = 1, m = 0, n = 0, k = 0;
  int64_t row_grain = 1;  // The left operand is read best from multiples of this many rows.
};

using Gemms = std::vector<std::unique_ptr<GemmOperands>>;

/// For sizing what products that run one after another share.
template <class Each, class Measure>
int64_t largest(const std::vector<Each>& all, const Measure& measure) {
  int64_t result = 0;
  for (const Each& each : all) result = std::max(result, measure(each));
  return result;
}

/// The single one of a MatMul.
Gemms matmul_gemms(const KernelSpec& spec);
/// Those of any pass of a convolution.
Gemms im2col_gemms(const KernelSpec& spec);
/// Runs products whose results together are the step's.
std::unique_ptr<Kernel> gemm_kernel(const KernelSpec& spec, Gemms products);

}  // namespace onnxgrad::cpu
