// Which kernel runs which step.
#include "cpu/select.hpp"

#include "core/fail.hpp"
#include "cpu/conv/implicit_gemm.hpp"
#include "cpu/conv/winograd.hpp"
#include "cpu/gemm/small_m.hpp"

namespace onnxgrad::cpu {
using ir::Op;
namespace {

std::unique_ptr<Kernel> named(std::string_view name, std::unique_ptr<Kernel> kernel) {
  kernel->name = name;
  return kernel;
}

std::unique_ptr<Kernel> convolution_kernel(const KernelSpec& spec) {
  if (has_small_groups(spec.launch)) return named("depthwise", depthwise_kernel(spec));
  const bool is_weight = spec.launch.op == Op::ConvWeightGrad;
  Gemms direct = im2col_gemms(spec);
  const bool has_winograd = suits_winograd(spec, direct);
  // Winograd's planes need float32, and there it is the faster.
  std::vector<ImplicitGemm> phases;
  if (!has_winograd || is_narrow_product(spec.launch)) phases = implicit_gemms_for(spec, direct);
  if (!phases.empty()) {
    return named("implicit-gemm", is_weight
                                      ? implicit_gemm_weight_kernel(spec, std::move(phases[0]))
                                      : implicit_gemm_kernel(spec, std::move(phases)));
  }
  if (!has_winograd) return named("im2col", gemm_kernel(spec, std::move(direct)));
  return named("winograd", is_weight ? winograd_weight_kernel(spec) : winograd_kernel(spec));
}

}  // namespace

bool takes_prologue(const ir::Launch& launch) {
  constexpr int64_t kMostColumns = 192;  // With more, several tasks would make the same rows.
  if (launch.op == Op::MatMul) {
    const ir::View& left = launch.inputs[0];
    return left.shape.size() == 2 && launch.product.shape[1] <= kMostColumns &&
           left.rounding == DType::Undefined &&
           (left.strides == Strides{left.shape[1], 1} || left.strides == Strides{1, left.shape[0]});
  }
  return launch.op == Op::MaxPool || launch.op == Op::SumPool ||
         ((launch.op == Op::Conv || launch.op == Op::ConvWeightGrad) && has_small_groups(launch));
}

std::unique_ptr<Kernel> select_kernel(const KernelSpec& spec, std::string_view /*forced*/) {
  const ir::Launch& launch = spec.launch;
  switch (launch.op) {
    case Op::Elementwise:
      return only_transposes(launch.expression) ? named("transpose", transpose_kernel(spec))
                                                : named("expression", elementwise_kernel(spec));
    case Op::MatMul: return matmul_kernel(spec);
    case Op::Conv:
    case Op::ConvDataGrad:
    case Op::ConvWeightGrad: return convolution_kernel(spec);
    case Op::MaxPool:
    case Op::MaxPoolGrad:
    case Op::SumPool:
    case Op::SumPoolGrad: return named("pool", depthwise_kernel(spec));
    case Op::Softmax:
    case Op::LogSoftmax:
    case Op::CrossEntropy: return named("softmax", softmax_kernel(spec));
    case Op::Recurrence:
    case Op::RecurrenceGrad: return named("recurrence", recurrence_kernel(spec));
    case Op::Attention:
    case Op::AttentionGrad: return named("attention", attention_kernel(spec));
    case Op::Gather:
    case Op::Scatter: return named("gather-scatter", indexing_kernel(spec));
    case Op::HostCall: return named("host-call", host_call_kernel(spec));
    default: fail("internal error: the CPU has no kernel for {}", ir::name_of(launch.op));
  }
}

}  // namespace onnxgrad::cpu
