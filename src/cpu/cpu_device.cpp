// Which kernel runs which step.
#include "cpu/cpu_device.hpp"

#include "core/fail.hpp"
#include "cpu/kernels.hpp"
#include "cpu/shifts.hpp"
#include "cpu/winograd.hpp"
#include "onnxgrad/threads.hpp"

namespace onnxgrad::cpu {

using ir::Op;

namespace {

std::unique_ptr<Kernel> convolution_kernel(const Setting& setting) {
  if (has_small_groups(setting.step)) return channelwise_kernel(setting);
  const bool is_weight = setting.step.op == Op::ConvWeightGrad;
  Products direct = conv_products(setting);
  const bool has_winograd = suits_winograd(setting, direct);
  // Winograd's planes need float32, and there it is the faster.
  std::vector<Shifts> phases;
  if (!has_winograd || is_narrow_product(setting.step)) phases = shifts_for(setting, direct);
  if (!phases.empty()) {
    return is_weight ? shifted_weight_kernel(setting, std::move(phases[0]))
                     : shifted_kernel(setting, std::move(phases));
  }
  if (!has_winograd) return gemm_kernel(setting, std::move(direct));
  return is_weight ? winograd_weight_kernel(setting) : winograd_kernel(setting);
}

}  // namespace

std::shared_ptr<void> CpuDevice::allocate(size_t bytes) const { return onnxgrad::allocate(bytes); }

int CpuDevice::workers() const { return get_threads(); }

bool CpuDevice::takes_prologue(const ir::Step& step) const {
  constexpr int64_t kMostColumns = 192;  // With more, several tasks would make the same rows.
  if (step.op == Op::MatMul) {
    const ir::View& left = step.inputs[0];
    return left.shape.size() == 2 && step.product.shape[1] <= kMostColumns &&
           left.rounding == DType::Undefined &&
           (left.strides == Strides{left.shape[1], 1} || left.strides == Strides{1, left.shape[0]});
  }
  return step.op == Op::MaxPool || step.op == Op::SumPool ||
         ((step.op == Op::Conv || step.op == Op::ConvWeightGrad) && has_small_groups(step));
}

std::unique_ptr<Kernel> CpuDevice::prepare(const ir::Step& step, int workers) const {
  const Setting setting{step, simd_, workers};
  switch (step.op) {
    case Op::Elementwise:
      return only_transposes(step.expression) ? transposition_kernel(setting)
                                              : elementwise_kernel(setting);
    case Op::MatMul: return matmul_kernel(setting);
    case Op::Conv:
    case Op::ConvDataGrad:
    case Op::ConvWeightGrad: return convolution_kernel(setting);
    case Op::MaxPool:
    case Op::MaxPoolGrad:
    case Op::SumPool:
    case Op::SumPoolGrad: return channelwise_kernel(setting);
    case Op::Softmax:
    case Op::LogSoftmax:
    case Op::CrossEntropy: return softmax_kernel(setting);
    case Op::Recurrence:
    case Op::RecurrenceGrad: return recurrence_kernel(setting);
    case Op::Attention:
    case Op::AttentionGrad: return attention_kernel(setting);
    case Op::Gather:
    case Op::Scatter: return indexing_kernel(setting);
    case Op::HostCall: return host_call_kernel(setting);
    default: fail("internal error: the CPU has no kernel for {}", ir::name_of(step.op));
  }
}

const Device& device() {
  static const CpuDevice instance(default_simd());
  return instance;
}

}  // namespace onnxgrad::cpu
