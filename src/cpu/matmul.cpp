// Matrices of any strides as operands of the blocked product.
#include "core/convert.hpp"
#include "cpu/gemm.hpp"
#include "cpu/view_walk.hpp"

namespace onnxgrad::cpu {
namespace {

class Matrices : public Operands {
 public:
  explicit Matrices(const Setting& setting)
      : simd_(setting.simd),
        a_(setting.step.inputs[0]),
        b_(setting.step.inputs[1]),
        c_(setting.step.product),
        row_axis_(c_.shape.size() - 2) {
    rows = c_.shape[row_axis_];
    columns = c_.shape.back();
    depth = a_.shape.back();
    batches = c_.size() / (rows * columns);
    in_pairs = multiplies_pairs(setting);
    right_rounding = b_.rounding;
  }

  Panel left(const Frame& frame, int64_t batch, Range row_range, Range depth_range,
             float* scratch) const override {
    constexpr int64_t kNear = 96;  // Steps this short still use most of each cache line.
    const int64_t row_stride = a_.strides[row_axis_];
    const int64_t depth_stride = a_.strides.back();
    const void* start = left_at(frame, batch, row_range.first, depth_range.first);
    if (a_.seen_as() == DType::Float32 && std::abs(depth_stride) <= kNear) {
      return {static_cast<const float*>(start), row_stride, depth_stride};
    }
    if (in_pairs && a_.dtype == DType::BFloat16 && depth_stride == 1 &&
        ((reinterpret_cast<intptr_t>(start) / 2 | row_stride | depth_range.count) & 1) == 0) {
      return {static_cast<const float*>(start), row_stride / 2, 1, true};
    }
    if (in_pairs && row_stride == 1) {
      simd_.load_pairs(a_.dtype, start, {depth_range.count, row_range.count, depth_stride, 1},
                       scratch, row_range.count);
      return {scratch, 1, row_range.count, true};
    }
    // Even a transposed operand gets gapless rows, so that those of a tile take few cache lines.
    simd_.load_block(a_.dtype, start,
                     {row_range.count, depth_range.count, row_stride, depth_stride}, scratch,
                     depth_range.count);
    simd_.round_run(scratch, row_range.count * depth_range.count, a_.rounding);
    return {scratch, depth_range.count, 1};
  }

  void announce_left(const Frame& frame, int64_t batch, Range row_range, Range depth_range,
                     Ahead& ahead) const override {
    Matrix{a_.dtype,
           left_at(frame, batch, row_range.first, depth_range.first),
           {row_range.count, depth_range.count, a_.strides[row_axis_], a_.strides.back()}}
        .announce(ahead);
  }

  Matrix right(const Frame& frame, int64_t batch, int64_t first) const override {
    const int64_t offset = offset_of(b_, batch, row_axis_) + first * b_.strides[row_axis_];
    return {b_.dtype,
            advance(frame.at(b_), offset, size_of(b_.dtype)),
            {depth - first, columns, b_.strides[row_axis_], b_.strides.back()}};
  }

  Rows result(int64_t batch, int64_t first) const override {
    const int64_t pitch = c_.strides[row_axis_];
    return {offset_of(c_, batch, row_axis_) + first * pitch, pitch, rows - first};
  }

 private:
  const void* left_at(const Frame& frame, int64_t batch, int64_t row, int64_t column) const {
    const int64_t offset =
        offset_of(a_, batch, row_axis_) + row * a_.strides[row_axis_] + column * a_.strides.back();
    return advance(frame.at(a_), offset, size_of(a_.dtype));
  }

  const Simd& simd_;
  const ir::View &a_, &b_, &c_;
  size_t row_axis_;
};

}  // namespace

std::unique_ptr<Kernel> matmul_kernel(const Setting& setting) {
  std::vector<std::unique_ptr<Operands>> products;
  products.push_back(std::make_unique<Matrices>(setting));
  return gemm_kernel(setting, std::move(products));
}

}  // namespace onnxgrad::cpu
