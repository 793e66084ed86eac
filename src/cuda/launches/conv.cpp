// Chooses how to run a convolution or one of its gradients. In order of preference: a generated
// depthwise kernel, a GEMM (1x1, or im2col), Winograd, cuDNN, and a slow generated direct kernel.
// cuDNN gets both images and weights in channels-last layout.
#include "cuda/launches/specs.hpp"
#include "cuda/plan.hpp"

namespace onnxgrad::cuda {
namespace {

/// Returns `view`, whose axes are in ONNX's order, if it is aligned, contiguous in NHWC and of
/// `dtype`. Otherwise returns such a view, without memory yet, to copy it to.
View as_channels_last(const View& view, DType dtype) {
  const View dense = dense_view(dtype, view.shape, image_order(view.shape.size()));
  const bool suits = view.dtype == dtype && view.rounding == DType::Undefined &&
                     alignment_of(view) == kDeviceAlignment &&
                     same_strides(view.shape, view.strides, dense.strides);
  return suits ? view : dense;
}

/// Returns false if cuDNN has nothing for these types.
bool try_conv(Plan& plan, const ir::Launch& launch, Arithmetic arithmetic, DType result) {
  // The result's index in {image, weight, output}.
  const size_t written = launch.op == ir::Op::Conv ? 2 : launch.op == ir::Op::ConvDataGrad ? 0 : 1;
  std::array<View, 3> given{launch.inputs[0], launch.inputs[1], result_buffer_for(plan, launch)},
      used;
  if (written < 2) std::swap(given[written], given[2]);
  for (size_t i = 0; i < given.size(); ++i) {
    given[i] = i == 1 ? weight_as_onnx(given[i]) : image_as_onnx(given[i]);
    used[i] = as_channels_last(given[i], i == written ? result : arithmetic.operands);
  }
  const std::optional<ConvSpec> spec =
      conv_spec(launch.op, std::get<ir::Window>(launch.attributes), used, arithmetic.tf32);
  const std::shared_ptr<Routine> routine = spec ? plan.context.routine(*spec) : nullptr;
  if (!routine) return false;
  for (size_t i = 0; i < given.size(); ++i) {
    used[i] = plan.scratch(used[i]);
    if (i != written) add_copy(plan, given[i], used[i]);
  }
  plan.call(routine, {used.begin(), used.end()});
  const size_t rank = launch.product.shape.size();
  View product = transposed(used[written], written == 1 ? weight_order(rank) : image_order(rank));
  if (written == 1) {
    const View copy = plan.scratch(dense_view(product.dtype, product.shape));
    add_copy(plan, std::exchange(product, copy), copy);
  }
  add_epilogue(plan, launch, product);
  return true;
}

/// A row-major view as a matrix, with all axes but the last merged.
View as_rows(View view) {
  view.shape = {view.size() / view.shape.back(), view.shape.back()};
  view.strides = row_major(view.shape);
  return view;
}

/// Runs the convolution as one GEMM. Returns false unless it is pointwise (1x1, with no stride or
/// padding), or has so few channels and taps that im2col is cheap.
bool try_as_matmul(Plan& plan, const ir::Launch& launch, DType dtype) {
  constexpr int64_t kFewChannels = 4;
  constexpr int64_t kMostGrowth = 3;  // The im2col matrix's size over the output's.
  const auto& window = std::get<ir::Window>(launch.attributes);
  const bool for_image = launch.op == ir::Op::ConvDataGrad,
             for_weight = launch.op == ir::Op::ConvWeightGrad;
  const View& image = for_image ? launch.product : launch.inputs[0];
  const View& output = for_image    ? launch.inputs[0]
                       : for_weight ? launch.inputs[1]
                                    : launch.product;
  const bool is_pointwise =
      element_count(window.kernel) == 1 && element_count(window.strides) == 1 &&
      std::ranges::count(window.pads, 0) == window.rank() &&
      std::equal(image.shape.begin(), image.shape.end() - 1, output.shape.begin());
  const bool reads_little =
      image.shape.back() <= kFewChannels &&
      element_count(window.kernel) * image.shape.back() <= kMostGrowth * output.shape.back();
  if (window.groups > 1 || (!is_pointwise && (for_image || !reads_little))) return false;
  const View a =
      is_pointwise ? as_rows(launch.inputs[0]) : add_im2col(plan, window, image, output, dtype);
  const View b = as_rows(launch.inputs[1]);
  View product = add_gemm(plan, for_weight ? transposed(a) : a, for_image ? transposed(b) : b,
                          as_rows(result_buffer_for(plan, launch)));
  product.shape = launch.product.shape;
  Shape padded = product.shape;
  padded.back() = product.strides[0];
  product.strides = row_major(padded);
  add_epilogue(plan, launch, product);
  return true;
}

}  // namespace

std::string_view add_conv(Plan& plan, const ir::Launch& launch) {
  const Arithmetic arithmetic = arithmetic_for(
      launch.inputs[0].seen_as(), launch.inputs[1].seen_as(), plan.context.options.tf32);
  if (is_depthwise(launch)) {
    add_window(plan, launch);
    return "depthwise";
  }
  if (try_as_matmul(plan, launch, arithmetic.operands)) return "im2col";
  if (try_winograd(plan, launch)) return "winograd";
  // cuDNN seldom has an engine for float32 from 16-bit operands. So a large convolution takes a
  // 16-bit result, as under PyTorch's autocast. A float16 forward pass does not, as it may overflow
  // before its epilogue. Small ones stay exact, through the float32 copies below.
  constexpr int64_t kFewestRounded = 1 << 22;  // The multiplications that count as large.
  const View& weight = launch.op == ir::Op::ConvWeightGrad ? launch.product : launch.inputs[1];
  const View& output = launch.op == ir::Op::Conv
                           ? launch.product
                           : launch.inputs[launch.op == ir::Op::ConvWeightGrad ? 1 : 0];
  const bool rounds = size_of(launch.inputs[0].seen_as()) == 2 &&
                      (launch.op != ir::Op::Conv || arithmetic.operands == DType::BFloat16) &&
                      output.size() / output.shape.back() * weight.size() >= kFewestRounded;
  const bool stays_narrow = rounds || arithmetic.operands == result_buffer_for(plan, launch).dtype;
  if (try_conv(plan, launch, arithmetic, stays_narrow ? arithmetic.operands : DType::Float32))
    return "cudnn";
  // TF32 holds narrow operands exactly.
  if (arithmetic.operands != DType::Float32 &&
      try_conv(plan, launch, {DType::Float32, true}, DType::Float32))
    return "widened-cudnn";
  add_window(plan, launch);
  return "direct";
}

}  // namespace onnxgrad::cuda
