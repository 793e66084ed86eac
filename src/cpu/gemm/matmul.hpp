// MatMul as operands of the blocked GEMM: C[batch..., M, N] = A[batch..., M, K] *
// B[batch..., K, N], where A and B may have any strides.
#pragma once

#include "cpu/gemm/gemm.hpp"

namespace onnxgrad::cpu {

class MatmulOperands : public GemmOperands {
 public:
  explicit MatmulOperands(const KernelSpec& spec);

  Panel a_panel(const Frame& frame, int64_t batch, Range row_range, Range depth_range,
                float* scratch) const override;
  void prefetch_a(const Frame& frame, int64_t batch, Range row_range, Range depth_range,
                  Prefetcher& prefetcher) const override;
  Matrix b_rows(const Frame& frame, int64_t batch, int64_t first) const override;
  Rows result(int64_t batch, int64_t first) const override;

 private:
  Matrix matrix_of(const Frame& frame, const ir::View& view, int64_t batch) const;

  const ir::View &a_, &b_, &c_;
  size_t row_axis_;
};

}  // namespace onnxgrad::cpu
