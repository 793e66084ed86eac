// Matrix products and convolutions, and their definitions in simpler primitives.
#include "graph/builders/dense.hpp"

#include "core/fail.hpp"
#include "graph/builders/elementwise.hpp"
#include "graph/builders/reductions.hpp"
#include "graph/builders/views.hpp"
#include "graph/builders/windows.hpp"

namespace onnxgrad::ir {
namespace {

DType result_type(Value a, Value b, DType given) {
  if (given != DType::Undefined) return given;
  if (a.dtype() != b.dtype()) fail("cannot multiply {} by {}", a.dtype(), b.dtype());
  return a.dtype();
}

Shape with_matrix(Shape batch, int64_t rows, int64_t columns) {
  batch.insert(batch.end(), {rows, columns});
  return batch;
}

Shape batch_of(Value x) { return {x.shape().begin(), x.shape().end() - 2}; }

/// All axes but the last become one.
Value as_matrix(Value x) {
  return reshape(x, {element_count(std::span(x.shape()).first(x.rank() - 1)), x.size(-1)});
}

/// Whether `x` is W + A B with a low-rank A B, as in LoRA. Multiplying by W and by A and B
/// separately then avoids forming that sum and its gradient.
bool is_low_rank_update(Value x) {
  if (x.rank() != 2 || !x.node().is(ScalarOp::Add) || x.operand(0).type() != x.type()) return false;
  const Value update = x.operand(1);
  return update.node().op == Op::MatMul && update.type() == x.type() &&
         update.operand(0).dtype() == x.dtype() &&
         4 * update.operand(0).size(1) <= std::min(x.size(0), x.size(1));
}

/// A convolution that is a plain matrix product.
bool is_pointwise(const Window& window, const Shape& from, const Shape& to) {
  const auto all = [](const std::vector<int64_t>& numbers, int64_t value) {
    return std::ranges::count(numbers, value) == std::ssize(numbers);
  };
  return window.groups == 1 && from == to && all(window.kernel, 1) && all(window.strides, 1) &&
         all(window.pads, 0);
}

/// An axis with a single output position can have any stride. Making it as long as the window lets
/// the kernel see that each input element meets only one tap.
Window without_overlap(Window window, const Shape& positions) {
  for (int axis = 0; axis < window.rank(); ++axis) {
    if (positions[axis] == 1 && window.dilations[axis] == 1)
      window.strides[axis] = std::max(window.strides[axis], window.kernel[axis]);
  }
  return window;
}

/// [..., groups * n] as [groups, rows, n].
Value split_groups(Value x, int64_t groups) {
  x = as_matrix(x);
  return move_axis(reshape(x, {x.size(0), groups, x.size(1) / groups}), 1, 0);
}

Value join_groups(Value x, const Shape& shape) { return reshape(move_axis(x, 0, 1), shape); }

/// One tap of a weight, as [groups, channels, filters].
Value weight_tap(Value weight, const Window& window, int64_t tap) {
  weight = reshape(weight, {element_count(window.kernel), weight.size(-2), weight.size(-1)});
  return split_groups(pick(weight, 0, tap), window.groups);
}

}  // namespace

Value matmul(Value a, Value b, DType result) {
  const DType dtype = result_type(a, b, result);
  if (a.rank() == 0 || b.rank() == 0 || a.size(-1) != b.size(b.rank() == 1 ? 0 : -2)) {
    fail("cannot multiply the matrices {} and {}: the inner sizes must be equal", a.shape(),
         b.shape());
  }
  if (b.rank() == 1) return squeeze(matmul(a, unsqueeze(b, 1), dtype), -1);
  if (a.rank() == 1) return squeeze(matmul(unsqueeze(a, 0), b, dtype), -2);
  if (is_low_rank_update(b)) {
    const Value update = b.operand(1);
    return matmul(a, b.operand(0), dtype) +
           matmul(matmul(a, update.operand(0)), update.operand(1), dtype);
  }
  const Shape batch = broadcast_shapes(batch_of(a), batch_of(b));
  const Shape shape = with_matrix(batch, a.size(-2), b.size(-1));
  if (a.size() == 0 || b.size() == 0) return full(a.graph(), {dtype, shape}, 0);
  // If the whole batch shares B, fold the batch into M. B's gradient then needs no extra sum.
  if (!batch.empty() && element_count(batch_of(b)) == 1) {
    return reshape(matmul(as_matrix(a), as_matrix(b), dtype), shape);
  }
  a = broadcast_to(a, with_matrix(batch, a.size(-2), a.size(-1)));
  b = broadcast_to(b, with_matrix(batch, b.size(-2), b.size(-1)));
  return a.graph().add(Op::MatMul, {a, b}, {{dtype, shape}});
}

Value matmul_definition(Value a, Value b) {
  const Value products = unsqueeze(a, -1) * unsqueeze(b, -3);
  return squeeze(sum(products, {products.rank() - 2}), -2);
}

Value conv(Value image, Value weight, const Window& window, const Shape& positions, DType result) {
  const Type type{result_type(image, weight, result),
                  image_shape(image.size(0), positions, weight.size(-1))};
  if (image.size() == 0 || weight.size() == 0) return full(image.graph(), type, 0);
  if (is_pointwise(window, positions_of(image), positions)) {
    return reshape(matmul(as_matrix(image), as_matrix(weight), type.dtype), type.shape);
  }
  if (window.groups > 1 && weight.size(-2) == 1 && weight.size(-1) > window.groups) {
    // Repeating each input channel once per filter makes this a depthwise convolution.
    Window depthwise = window;
    depthwise.groups = weight.size(-1);
    return conv(repeat_each(image, image.rank() - 1, depthwise.groups / window.groups), weight,
                depthwise, positions, result);
  }
  if (has_window_kernel(image.dtype(), window)) {
    return image.graph().add(Op::Conv, {image, weight}, {type}, window);
  }
  Value total = full(image.graph(), type, 0);
  int64_t tap = 0;
  for (const Value seen : tap_views(image, window, positions, 0)) {
    const Value product =
        matmul(split_groups(seen, window.groups), weight_tap(weight, window, tap++), type.dtype);
    total = total + join_groups(product, type.shape);
  }
  return total;
}

Value conv_data_grad(Value gradient, Value weight, const Window& window, const Shape& positions,
                     DType result) {
  const int64_t channels = weight.size(-2) * window.groups;
  const Type type{result_type(gradient, weight, result),
                  image_shape(gradient.size(0), positions, channels)};
  if (gradient.size() == 0 || weight.size() == 0) return full(gradient.graph(), type, 0);
  if (is_pointwise(window, positions, positions_of(gradient))) {
    return reshape(matmul(as_matrix(gradient), transpose_matrix(as_matrix(weight)), type.dtype),
                   type.shape);
  }
  if (has_window_kernel(gradient.dtype(), window)) {
    return gradient.graph().add(Op::ConvDataGrad, {gradient, weight}, {type},
                                without_overlap(window, positions_of(gradient)));
  }
  Values terms;
  for (int64_t tap = 0; tap < element_count(window.kernel); ++tap) {
    const Value product = matmul(split_groups(gradient, window.groups),
                                 transpose_matrix(weight_tap(weight, window, tap)), type.dtype);
    terms.push_back(
        join_groups(product, image_shape(gradient.size(0), positions_of(gradient), channels)));
  }
  return sum_tap_terms(terms, window, positions);
}

Value conv_weight_grad(Value image, Value gradient, const Window& window, DType result) {
  const Shape matrix{image.size(-1) / window.groups, gradient.size(-1)};
  const Type type{result_type(image, gradient, result),
                  with_matrix(window.kernel, matrix[0], matrix[1])};
  if (image.size() == 0 || gradient.size() == 0) return full(image.graph(), type, 0);
  if (is_pointwise(window, positions_of(image), positions_of(gradient))) {
    return reshape(matmul(transpose_matrix(as_matrix(image)), as_matrix(gradient), type.dtype),
                   type.shape);
  }
  if (has_window_kernel(image.dtype(), window)) {
    return image.graph().add(Op::ConvWeightGrad, {image, gradient}, {type}, window);
  }
  Values taps;
  for (const Value seen : tap_views(image, window, positions_of(gradient), 0)) {
    const Value product = matmul(transpose_matrix(split_groups(seen, window.groups)),
                                 split_groups(gradient, window.groups), type.dtype);
    taps.push_back(join_groups(product, matrix));
  }
  return reshape(stack(taps, 0), type.shape);
}

}  // namespace onnxgrad::ir
