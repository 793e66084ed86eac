// The blocked, threaded matrix product. Matmul and convolution differ only in their operands.
#pragma once

#include "cpu/kernels.hpp"

namespace onnxgrad::cpu {

struct Matrix {
  DType dtype;
  const void* data;
  Block block;

  /// Adds its elements, unless they lie scattered.
  void announce(Ahead& ahead) const;
};

/// Rows of the left operand, as floats.
struct Panel {
  const float* data;
  int64_t row_stride, depth_stride;
  bool in_pairs = false;  // As Simd::multiply_pairs reads them.
  Places places{};
};

/// Evenly spaced rows of the result, as indices of the step's expression.
struct Rows {
  int64_t index, pitch, count;
};

/// `batches` products of [rows, depth] by [depth, columns].
class Operands {
 public:
  virtual ~Operands() = default;
  /// May use `scratch`, which has room for `left_size`, and must for a narrow operand.
  virtual Panel left(const Frame& frame, int64_t batch, Range row_range, Range depth_range,
                     float* scratch) const = 0;
  virtual int64_t left_size(int64_t row_count, int64_t depth_count) const {
    return row_count * depth_count;
  }
  /// Adds what `left` will read for the same ranges, if it can tell.
  virtual void announce_left(const Frame& /*frame*/, int64_t /*batch*/, Range /*row_range*/,
                             Range /*depth_range*/, Ahead& /*ahead*/) const {}
  /// The rows of the right operand from `first` on, as far as they are evenly spaced.
  virtual Matrix right(const Frame& frame, int64_t batch, int64_t first) const = 0;
  /// The rows of the result from `first` on, as far as they are evenly spaced.
  virtual Rows result(int64_t batch, int64_t first) const = 0;

  /// The rows that this much of the right operand's depth takes when it is packed.
  int64_t packed_rows(int64_t count) const { return in_pairs ? ceil_div(count, 2) : count; }

  bool in_pairs = false;  // Whether the product is of pairs of bfloat16.
  DType right_rounding = DType::Undefined;
  int64_t batches = 1, rows = 0, columns = 0, depth = 0;
};

/// Whether both operands are exact as bfloat16, and the CPU can multiply pairs of those.
bool multiplies_pairs(const Setting& setting);

/// Runs products whose results together are the step's.
std::unique_ptr<Kernel> gemm_kernel(const Setting& setting,
                                    std::vector<std::unique_ptr<Operands>> products);

/// Writes `matrix` as rows `first`... of a right operand of `depth` rows, in the panels that
/// Simd::multiply reads. For Simd::multiply_pairs, `first` must be even.
void pack_right(const Simd& simd, const Matrix& matrix, int64_t first, int64_t depth, float* packed,
                bool in_pairs = false);

}  // namespace onnxgrad::cpu
