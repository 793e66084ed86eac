// Works out the strides, leading dimensions, alignments and padding for the libraries.
#include "cuda/launches/specs.hpp"

#include <numeric>

#include "cuda/plan.hpp"

namespace onnxgrad::cuda {

Arithmetic arithmetic_for(DType a, DType b, bool permits_tf32) {
  if (a == b && size_of(a) == 2) return {a, false};
  if (size_of(a) == 1 && size_of(b) == 1) return {DType::BFloat16, false};
  return {DType::Float32, permits_tf32 || (is_narrow(a) && is_narrow(b))};
}

std::optional<MatmulSpec::Matrix> matrix_of(const View& view) {
  const auto rank = static_cast<int>(view.shape.size());
  const View batches = ir::coalesced(view, axis_range(0, rank - 2));
  const int64_t batch_stride = batches.size() > 1 ? batches.strides[0] : 0;
  if (view.buffer == ir::kIotaBuffer || view.rounding != DType::Undefined ||
      batches.shape.size() > 1 || batch_stride < 0)
    return std::nullopt;
  for (const bool by_rows : {true, false}) {
    const int inner = rank - (by_rows ? 1 : 2), outer = rank - (by_rows ? 2 : 1);
    const int64_t pitch = view.shape[outer] > 1 ? view.strides[outer] : view.shape[inner];
    if ((view.shape[inner] > 1 && view.strides[inner] != 1) || pitch < view.shape[inner]) continue;
    const int64_t step = std::gcd(pitch, batch_stride) * static_cast<int64_t>(size_of(view.dtype));
    return {{view.dtype, by_rows, pitch, batch_stride,
             static_cast<uint32_t>(std::gcd(step, alignment_of(view)))}};
  }
  return std::nullopt;
}

Axes image_order(size_t rank) {
  Axes order = axis_range(2, static_cast<int>(rank));
  order.insert(order.begin(), 0);
  order.push_back(1);
  return order;
}

Axes weight_order(size_t rank) {
  Axes order = axis_range(2, static_cast<int>(rank));
  order.insert(order.end(), {1, 0});
  return order;
}

View image_as_onnx(const View& image) {
  return transposed(image, inverse(image_order(image.shape.size())));
}

View weight_as_onnx(const View& weight) {
  return transposed(weight, inverse(weight_order(weight.shape.size())));
}

std::optional<ConvSpec> conv_spec(ir::Op pass, const ir::Window& window,
                                  const std::array<View, 3>& operands, bool tf32) {
  ConvSpec spec{pass, {},   window.strides, window.dilations, window.pads,
                {},   tf32, window.direct,  window.half_sums};
  for (int axis = 0; axis < window.rank(); ++axis) {
    const int64_t before = window.pads[axis], stride = window.strides[axis];
    // Any end padding in [least, least + stride) gives the same output size. Most engines want
    // symmetric padding, so take the value nearest to `before`.
    const int64_t least = (operands[2].shape[axis + 2] - 1) * stride + window.extent(axis) -
                          operands[0].shape[axis + 2] - before;
    const int64_t after = std::clamp(before, least, least + stride - 1);
    if (before < 0 || after < 0) return std::nullopt;
    spec.pads_after.push_back(after);
  }
  const bool is_line = window.rank() == 1;
  for (size_t i = 0; i < operands.size(); ++i) {
    Shape shape = operands[i].shape;
    if (is_line) shape.insert(shape.begin() + 2, 1);
    // cuDNN infers the layout from the strides, including those of axes of size 1.
    spec.operands[i] = {operands[i].dtype, shape, dense_strides(shape, image_order(shape.size()))};
  }
  if (is_line) {
    for (auto* numbers : {&spec.strides, &spec.dilations}) numbers->insert(numbers->begin(), 1);
    for (auto* numbers : {&spec.pads_before, &spec.pads_after})
      numbers->insert(numbers->begin(), 0);
  }
  return spec;
}

std::optional<Operand> heads_of(const View& view) {
  constexpr int64_t kGrain = 8, kWidest = 128;
  Operand operand{view.dtype, view.shape, view.strides};
  while (operand.shape.size() < 4) {
    operand.shape.insert(operand.shape.begin(), 1);
    operand.strides.insert(operand.strides.begin(), 0);
  }
  const int64_t width = view.shape.back();
  if (operand.shape.size() > 4 || size_of(view.dtype) != 2 || width % kGrain != 0 ||
      width > kWidest || view.strides.back() != 1 || alignment_of(view) != kDeviceAlignment)
    return std::nullopt;
  for (int axis = 0; axis < 3; ++axis) {
    if (operand.shape[axis] == 1) operand.strides[axis] = view.size();
    if (operand.strides[axis] <= 0 || operand.strides[axis] % kGrain != 0) return std::nullopt;
  }
  return operand;
}

}  // namespace onnxgrad::cuda
