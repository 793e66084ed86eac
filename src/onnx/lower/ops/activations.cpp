// Activation functions.
#include "onnx/lower/node.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

Value hard_sigmoid(Value x, double alpha, double beta) {
  // Unlike Clip, it has no gradient at its ends.
  const Value line = x * alpha + beta;
  return select(line <= 0, 0, select(line >= 1, 1, line));
}

/// The branch that is not taken must stay finite, or its gradient of zero would become NaN.
Value exponential_unit(Value x, Value negative_argument, double alpha) {
  return select(x > 0, x, alpha * expm1(select(x > 0, 0, negative_argument)));
}

Value clip(Node& node) {
  Value x = node.input(0);
  const auto bound = [&](const char* name, size_t index) {
    if (node.proto().find(name) != nullptr) return scalar(x.graph(), x.dtype(), node.number(name));
    return node.optional(index) ? reshape(node.input(index), {}) : Value();
  };
  const Value low = bound("min", 1);
  const Value high = bound("max", 2);
  if (!low && !high) return x;
  return clamp(x, low ? Operand(low) : neutral_element(Combiner::Max, x.dtype()),
               high ? Operand(high) : neutral_element(Combiner::Min, x.dtype()));
}

Value prelu(Node& node) {
  const Value x = node.input(0);
  Value slope = node.input(1);
  if (node.opset() < 7 && slope.rank() == 1 && x.rank() > 2) {
    Shape shape(x.rank() - 1, 1);
    shape[0] = slope.size();
    slope = reshape(slope, shape);
  }
  return select(x > 0, x, x * broadcast_to(slope, x.shape()));
}

/// Before opset 13, these work on all axes from `axis` on together.
template <class Apply>
auto along_axis(Apply apply) {
  return [apply](Node& node) {
    const Value x = node.input(0);
    if (node.opset() >= 13) return apply(x, node.axis("axis", -1, x.rank()));
    const int axis = node.axis("axis", x.rank() == 1 ? 0 : 1, x.rank());
    Shape shape(x.shape().begin(), x.shape().begin() + axis);
    shape.push_back(element_count(std::span(x.shape()).subspan(axis)));
    return reshape(apply(reshape(x, shape), axis), x.shape());
  };
}

Value gated(Node& node, Value gate) {
  return cast(gate * widen(node.shaped(1, gate.shape())), node.input(0).dtype());
}

Value hardmax(Value x, int axis) {
  return cast(equal(arg_reduce(Combiner::Max, x, axis), iota_along(x, axis)), x.dtype());
}

}  // namespace

void add_activations(Registry& registry) {
  const auto add = [&](const char* name, Value (*apply)(Node&, Value)) {
    registry.add(name, "d", [apply](Node& node) { return apply(node, node.input(0)); });
  };
  add("Relu", [](Node&, Value x) { return relu(x); });
  add("Sigmoid", [](Node&, Value x) { return sigmoid(x); });
  add("Tanh", [](Node&, Value x) { return tanh(x); });
  add("Softplus", [](Node&, Value x) { return softplus(x); });
  add("Softsign", [](Node&, Value x) { return x / (1 + abs(x)); });
  add("Mish", [](Node&, Value x) { return x * tanh(softplus(x)); });
  add("HardSwish", [](Node&, Value x) { return x * hard_sigmoid(x, 1.0 / 6, 0.5); });
  add("HardSigmoid", [](Node& node, Value x) {
    return hard_sigmoid(x, node.number("alpha", 0.2F), node.number("beta", 0.5));
  });
  add("Swish", [](Node& node, Value x) { return x * sigmoid(x * node.number("alpha", 1)); });
  add("LeakyRelu",
      [](Node& node, Value x) { return select(x > 0, x, x * node.number("alpha", 0.01F)); });
  add("ThresholdedRelu",
      [](Node& node, Value x) { return select(x <= node.number("alpha", 1), 0, x); });
  add("Elu", [](Node& node, Value x) { return exponential_unit(x, x, node.number("alpha", 1)); });
  add("Celu", [](Node& node, Value x) {
    const double alpha = node.number("alpha", 1);
    return exponential_unit(x, x / alpha, alpha);
  });
  add("Selu", [](Node& node, Value x) {
    return node.number("gamma", 1.05070102214813232) *
           exponential_unit(x, x, node.number("alpha", 1.67326319217681885));
  });
  add("Shrink", [](Node& node, Value x) {
    const double bias = node.number("bias", 0);
    const double threshold = node.number("lambd", 0.5);
    return select(x < -threshold, x + bias, select(x > threshold, x - bias, 0));
  });
  registry.add("Clip", "ds", clip);
  registry.add("Gelu", "d", [](Node& node) {
    return gelu(node.input(0), node.choice("approximate", {"none", "tanh"}) == 1);
  });
  registry.add("GeGLU", "d", [](Node& node) {
    const bool tanh_form = node.choice("approximate", {"none", "tanh"}) == 1;
    return gated(node, gelu(widen(node.input(0)), tanh_form));
  });
  registry.add("SwiGLU", "d", [](Node& node) {
    const Value x = widen(node.input(0));
    return gated(node, x * sigmoid(x * node.number("alpha", 1)));
  });
  registry.add("PRelu", "dw", prelu);
  registry.add("Softmax", "d", along_axis(softmax));
  registry.add("LogSoftmax", "d", along_axis(log_softmax));
  registry.add("Hardmax", "s", along_axis(hardmax));
}

}  // namespace onnxgrad::onnx
