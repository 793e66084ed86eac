// Which kernel runs which step.
#include "cpu/select.hpp"

#include "core/fail.hpp"
#include "cpu/shifts.hpp"
#include "cpu/thin_product.hpp"
#include "cpu/winograd.hpp"

namespace onnxgrad::cpu {
using ir::Op;
namespace {

std::unique_ptr<Kernel> named(std::string_view name, std::unique_ptr<Kernel> kernel) {
  kernel->name = name;
  return kernel;
}

std::unique_ptr<Kernel> convolution_kernel(const Setting& setting) {
  if (has_small_groups(setting.step)) return named("depthwise", channelwise_kernel(setting));
  const bool is_weight = setting.step.op == Op::ConvWeightGrad;
  Products direct = conv_products(setting);
  const bool has_winograd = suits_winograd(setting, direct);
  // Winograd's planes need float32, and there it is the faster.
  std::vector<Shifts> phases;
  if (!has_winograd || is_narrow_product(setting.step)) phases = shifts_for(setting, direct);
  if (!phases.empty()) {
    return named("implicit-gemm", is_weight ? shifted_weight_kernel(setting, std::move(phases[0]))
                                            : shifted_kernel(setting, std::move(phases)));
  }
  if (!has_winograd) return named("im2col", gemm_kernel(setting, std::move(direct)));
  return named("winograd", is_weight ? winograd_weight_kernel(setting) : winograd_kernel(setting));
}

}  // namespace

bool takes_prologue(const ir::Step& step) {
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

std::unique_ptr<Kernel> select_kernel(const Setting& setting, std::string_view /*forced*/) {
  const ir::Step& step = setting.step;
  switch (step.op) {
    case Op::Elementwise:
      return only_transposes(step.expression) ? named("transpose", transposition_kernel(setting))
                                              : named("expression", elementwise_kernel(setting));
    case Op::MatMul: return matmul_kernel(setting);
    case Op::Conv:
    case Op::ConvDataGrad:
    case Op::ConvWeightGrad: return convolution_kernel(setting);
    case Op::MaxPool:
    case Op::MaxPoolGrad:
    case Op::SumPool:
    case Op::SumPoolGrad: return named("pool", channelwise_kernel(setting));
    case Op::Softmax:
    case Op::LogSoftmax:
    case Op::CrossEntropy: return named("softmax", softmax_kernel(setting));
    case Op::Recurrence:
    case Op::RecurrenceGrad: return named("recurrence", recurrence_kernel(setting));
    case Op::Attention:
    case Op::AttentionGrad: return named("attention", attention_kernel(setting));
    case Op::Gather:
    case Op::Scatter: return named("gather-scatter", indexing_kernel(setting));
    case Op::HostCall: return named("host-call", host_call_kernel(setting));
    default: fail("internal error: the CPU has no kernel for {}", ir::name_of(step.op));
  }
}

}  // namespace onnxgrad::cpu
