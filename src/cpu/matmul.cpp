// Matrices of any strides as operands of the blocked product.
#include "core/convert.hpp"
#include "cpu/gemm.hpp"
#include "cpu/thin_product.hpp"
#include "cpu/view_walk.hpp"

namespace onnxgrad::cpu {
namespace {

class Matrices : public Operands {
 public:
  explicit Matrices(const Setting& setting)
      : Operands(setting.simd),
        a_(setting.step.inputs[0]),
        b_(setting.step.inputs[1]),
        c_(setting.step.product),
        row_axis_(c_.shape.size() - 2) {
    rows = c_.shape[row_axis_];
    columns = c_.shape.back();
    depth = a_.shape.back();
    batches = c_.size() / (rows * columns);
    if (a_.strides[row_axis_] == 1) row_grain = kMostLanes;
    // A small product in float32 gains less from AMX than waking it costs.
    constexpr double kFewestProducts = 1 << 24;
    const bool is_narrow = is_narrow_product(setting.step);
    if (is_narrow || static_cast<double>(c_.size()) * static_cast<double>(depth) >= kFewestProducts)
      multiplier = Multiplier::best(setting.simd, {rows, columns, depth}, is_narrow);
  }

  Panel left(const Frame& frame, int64_t batch, Range row_range, Range depth_range,
             float* /*scratch*/) const override {
    return {matrix_of(frame, a_, batch).part(row_range, depth_range)};
  }

  void announce_left(const Frame& frame, int64_t batch, Range row_range, Range depth_range,
                     Ahead& ahead) const override {
    matrix_of(frame, a_, batch).part(row_range, depth_range).announce(ahead);
  }

  Matrix right(const Frame& frame, int64_t batch, int64_t first) const override {
    return matrix_of(frame, b_, batch).part({first, depth - first}, {0, columns});
  }

  Rows result(int64_t batch, int64_t first) const override {
    const int64_t pitch = c_.strides[row_axis_];
    return {offset_of(c_, batch, row_axis_) + first * pitch, pitch, rows - first};
  }

 private:
  Matrix matrix_of(const Frame& frame, const ir::View& view, int64_t batch) const {
    return {
        view.dtype,
        advance(frame.at(view), offset_of(view, batch, row_axis_), size_of(view.dtype)),
        {view.shape[row_axis_], view.shape.back(), view.strides[row_axis_], view.strides.back()},
        view.rounding};
  }

  const ir::View &a_, &b_, &c_;
  size_t row_axis_;
};

}  // namespace

std::unique_ptr<Kernel> matmul_kernel(const Setting& setting) {
  Products products;
  products.push_back(std::make_unique<Matrices>(setting));
  const bool thin = is_thin(setting.step, *products[0]);
  auto kernel = thin ? thin_kernel(setting, std::move(products[0]))
                     : gemm_kernel(setting, std::move(products));
  kernel->name = thin ? "small-m-gemm" : "gemm";
  return kernel;
}

}  // namespace onnxgrad::cpu
