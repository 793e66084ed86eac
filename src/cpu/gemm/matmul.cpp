// Finds blocks of a MatMul's operands through their views.
#include "cpu/gemm/matmul.hpp"

#include "core/convert.hpp"
#include "cpu/view_walk.hpp"

namespace onnxgrad::cpu {

MatmulOperands::MatmulOperands(const KernelSpec& spec)
    : GemmOperands(spec.simd),
      a_(spec.launch.inputs[0]),
      b_(spec.launch.inputs[1]),
      c_(spec.launch.product),
      row_axis_(c_.shape.size() - 2) {
  m = c_.shape[row_axis_];
  n = c_.shape.back();
  k = a_.shape.back();
  batches = c_.size() / (m * n);
  has_spare_rows = spec.launch.has_spare_rows && batches == 1;
  if (a_.strides[row_axis_] == 1) row_grain = kMostLanes;
  // A small float32 GEMM gains less from AMX than it costs to wake the unit.
  constexpr double kFewestProducts = 1 << 24;
  const bool is_narrow = has_bf16_operands(spec.launch);
  if (is_narrow || static_cast<double>(c_.size()) * static_cast<double>(k) >= kFewestProducts)
    microkernel = Microkernel::best(spec.simd, {m, n, k}, is_narrow);
}

Panel MatmulOperands::a_panel(const Frame& frame, int64_t batch, Range row_range, Range depth_range,
                              float* /*scratch*/) const {
  return {matrix_of(frame, a_, batch).part(row_range, depth_range)};
}

void MatmulOperands::prefetch_a(const Frame& frame, int64_t batch, Range row_range,
                                Range depth_range, Prefetcher& prefetcher) const {
  matrix_of(frame, a_, batch).part(row_range, depth_range).prefetch(prefetcher);
}

Matrix MatmulOperands::b_rows(const Frame& frame, int64_t batch, int64_t first) const {
  return matrix_of(frame, b_, batch).part({first, k - first}, {0, n});
}

Rows MatmulOperands::result(int64_t batch, int64_t first) const {
  const int64_t pitch = c_.strides[row_axis_];
  return {offset_of(c_, batch, row_axis_) + first * pitch, pitch, m - first};
}

Matrix MatmulOperands::matrix_of(const Frame& frame, const ir::View& view, int64_t batch) const {
  return {view.dtype,
          advance(frame.at(view), offset_of(view, batch, row_axis_), size_of(view.dtype)),
          {view.shape[row_axis_], view.shape.back(), view.strides[row_axis_], view.strides.back()},
          view.rounding};
}

Gemms matmul_gemms(const KernelSpec& spec) {
  Gemms gemms;
  gemms.push_back(std::make_unique<MatmulOperands>(spec));
  return gemms;
}

}  // namespace onnxgrad::cpu
