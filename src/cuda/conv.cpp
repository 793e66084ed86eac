// Convolutions through cuDNN, whose weights are channels-last too.
#include "cuda/plan.hpp"
#include "cuda/specs.hpp"

namespace onnxgrad::cuda {
namespace {

/// `view`, whose axes are in ONNX's order, if that is of this type and suits. Else a place for a
/// copy.
View as_channels_last(const View& view, DType dtype) {
  const View dense = dense_view(dtype, view.shape, image_order(view.shape.size()));
  const bool suits = view.dtype == dtype && view.rounding == DType::Undefined &&
                     alignment_of(view) == kMirrorAlignment &&
                     same_strides(view.shape, view.strides, dense.strides);
  return suits ? view : dense;
}

/// Returns false if cuDNN has nothing for these types.
bool try_conv(Plan& plan, const ir::Step& step, Arithmetic arithmetic, DType result) {
  const size_t written = step.op == ir::Op::Conv ? 2 : step.op == ir::Op::ConvDataGrad ? 0 : 1;
  std::array<View, 3> given{step.inputs[0], step.inputs[1], home_of_product(plan, step)}, used;
  if (written < 2) std::swap(given[written], given[2]);
  for (size_t i = 0; i < given.size(); ++i) {
    given[i] = i == 1 ? weight_as_onnx(given[i]) : image_as_onnx(given[i]);
    used[i] = as_channels_last(given[i], i == written ? result : arithmetic.operands);
  }
  const std::optional<ConvSpec> spec =
      conv_spec(step.op, std::get<ir::Window>(step.attributes), used, arithmetic.tf32);
  const std::shared_ptr<Routine> routine = spec ? plan.context.routine(*spec) : nullptr;
  if (!routine) return false;
  for (size_t i = 0; i < given.size(); ++i) {
    used[i] = plan.scratch(used[i]);
    if (i != written) add_copy(plan, given[i], used[i]);
  }
  plan.call(routine, {used.begin(), used.end()});
  const size_t rank = step.product.shape.size();
  add_epilogue(plan, step,
               transposed(used[written], written == 1 ? weight_order(rank) : image_order(rank)));
  return true;
}

}  // namespace

void add_conv(Plan& plan, const ir::Step& step) {
  const Arithmetic arithmetic =
      arithmetic_for(step.inputs[0].seen_as(), step.inputs[1].seen_as(), plan.context.options.tf32);
  const DType result = arithmetic.operands == home_of_product(plan, step).dtype
                           ? arithmetic.operands
                           : DType::Float32;
  if (try_conv(plan, step, arithmetic, result)) return;
  // Few engines give a wide result of narrow operands, but TF32 holds those exactly.
  if (arithmetic.operands != DType::Float32 &&
      try_conv(plan, step, {DType::Float32, true}, DType::Float32))
    return;
  add_window(plan, step);
}

}  // namespace onnxgrad::cuda
