// Constants, ranges, random tensors and Dropout.
#include <cmath>
#include <numbers>

#include "onnx/lower/node.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

Value constant(Node& node) {
  if (const Attribute* value = node.attribute("value"); value != nullptr && value->tensor) {
    return node.value_of(*value->tensor);
  }
  if (const Attribute* list = node.attribute("value_floats")) {
    return node.graph().constant(Tensor::from({std::ssize(list->floats)}, list->floats));
  }
  if (const auto list = node.integers("value_ints")) return node.constant(*list);
  if (node.attribute("value_int") != nullptr)
    return reshape(node.constant({node.integer("value_int")}), {});
  if (node.attribute("value_float") == nullptr) fail("only dense tensors of numbers are supported");
  return scalar(node.graph(), DType::Float32, node.number("value_float"));
}

Value constant_of_shape(Node& node) {
  const Shape shape = node.known_integers(0);
  check_shape(shape);
  const Attribute* value = node.attribute("value");
  if (value == nullptr) return full(node.graph(), {DType::Float32, shape}, 0);
  if (!value->tensor) fail("the attribute \"value\" must be a tensor");
  return broadcast_to(reshape(node.value_of(*value->tensor), {}), shape);
}

Value range(Node& node) {
  node.attribute("stash_type");
  const Value start = widen(reshape(node.input(0), {}));
  const Value step = widen(reshape(node.input(2), {}));
  // Only the count decides a shape, so only that is guarded.
  const auto exact = [](Value x) { return cast(x, DType::Float64); };
  const Value span = exact(reshape(node.input(1), {})) - exact(start);
  const double count = node.graph().known(relu(ceil(span / exact(step)))).item();
  if (!(count <= static_cast<double>(kMaxElements))) fail("it would have {} elements", count);
  const Value steps = cast(iota(node.graph(), {static_cast<int64_t>(count)}), start.dtype());
  return cast(start + steps * step, node.input(0).dtype());
}

Value eye_like(Node& node) {
  const Value x = node.input(0);
  if (x.rank() != 2) fail("it takes a matrix, but got {}", x.shape());
  const auto offset = static_cast<double>(node.integer("k", 0));
  return cast(equal(iota_along(x, 1) - iota_along(x, 0), offset), node.dtype("dtype", x.dtype()));
}

Values dropout(Node& node) {
  const Value x = node.input(0);
  node.attribute("seed");  // The trainer's seed decides.
  const bool is_test = node.flag("is_test", node.opset() >= 7);
  const double fixed_ratio = node.number("ratio", 0.5);
  const Value ratio = node.optional(1) ? cast(reshape(node.input(1), {}), DType::Float32)
                                       : scalar(node.graph(), DType::Float32, fixed_ratio);
  const DType mask_type = node.opset() < 10 ? x.dtype() : DType::Bool;
  const auto as_written = [&] { return node.optional(2) ? node.known_number(2) != 0 : !is_test; };
  if (uniform_value(ratio) == 0 || !node.is_training(as_written)) {
    return {x, full(node.graph(), {mask_type, x.shape()}, 1)};
  }
  check_within(ratio, 0, std::nextafter(1.0F, 0.0F), "the ratio must be in [0, 1), but is {}");
  const Value kept = node.random_uniform(x.shape()) >= ratio;
  const Value scale = cast(stop_gradient(1 / (1 - ratio)), wide(x.dtype()));
  return {cast(select(kept, widen(x) * scale, 0), x.dtype()), cast(kept, mask_type)};
}

/// The type that a random operator's attributes give, or else its input.
Type random_type(Node& node) {
  node.attribute("seed");  // As for Dropout.
  const Value like = node.optional(0);
  if (like) return {node.dtype("dtype", like.dtype()), like.shape()};
  const std::optional<Integers> shape = node.integers("shape");
  if (!shape) fail("the attribute \"shape\" is missing");
  check_shape(*shape);
  return {node.dtype("dtype", DType::Float32), *shape};
}

Value uniform(Node& node) {
  const Type type = random_type(node);
  const double low = node.number("low", 0);
  return cast(low + node.random_uniform(type.shape) * (node.number("high", 1) - low), type.dtype);
}

/// By the Box-Muller transform.
Value normal(Node& node) {
  const Type type = random_type(node);
  const Value radius = sqrt(-2 * log(1 - node.random_uniform(type.shape)));
  const Value unit = radius * cos(2 * std::numbers::pi * node.random_uniform(type.shape));
  return cast(unit * node.number("scale", 1) + node.number("mean", 0), type.dtype);
}

Value bernoulli(Node& node) {
  const Type type = random_type(node);
  return cast(node.random_uniform(type.shape) < cast(node.input(0), DType::Float32), type.dtype);
}

/// The Gumbel-max trick: the argmax of the logits plus Gumbel noise is a sample from their softmax.
Value multinomial(Node& node) {
  node.attribute("seed");
  const Value logits = cast(node.ranked(0, 2), DType::Float32);
  const Shape shape{logits.size(0), node.integer("sample_size", 1), logits.size(1)};
  check_shape(shape);
  const Value noisy = unsqueeze(logits, 1) - log(-log(node.random_uniform(shape) + 0x1p-26));
  return cast(squeeze(arg_reduce(Combiner::Max, noisy, 2), 2), node.dtype("dtype", DType::Int32));
}

}  // namespace

void add_generators(Registry& registry) {
  registry.add("Constant", "s", constant);
  registry.add("ConstantOfShape", "s", constant_of_shape);
  registry.add("Range", "s", range);
  registry.add("EyeLike", "s", eye_like);
  for (const char* name : {"RandomUniform", "RandomUniformLike"}) registry.add(name, "s", uniform);
  for (const char* name : {"RandomNormal", "RandomNormalLike"}) registry.add(name, "s", normal);
  registry.add("Bernoulli", "s", bernoulli);
  registry.add("Multinomial", "s", multinomial);
  registry.add("Dropout", "ds", dropout);
}

}  // namespace onnxgrad::onnx
