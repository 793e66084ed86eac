// The ai.onnx.preview.training domain: Gradient, and the Adagrad, Momentum and Adam optimizers.
#include "onnx/lower/node.hpp"
#include "passes/autodiff/autodiff.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

Values gradient(Node& node) {
  NamedValues given;
  Values sources;
  for (const std::string list : {"xs", "zs"}) {
    const Attribute* names = node.attribute(list);
    for (size_t i = 0; names != nullptr && i < names->texts.size(); ++i) {
      // The Proxy makes each of xs a distinct variable, even if it is constant or equals another.
      const Value x = node.input(given.size());
      given.emplace_back(names->texts[i],
                         list == "xs" ? sources.emplace_back(proxy(x, names->texts[i])) : x);
    }
  }
  const Value y = node.lowering().lower_again(node.text("y", ""), given);
  if (!is_float(y.dtype())) fail("y is {}, so it has no gradient", y.dtype());
  Values gradients = differentiate({{y, full_like(y, 1)}}, sources, node.graph().phase);
  for (size_t i = 0; i < sources.size(); ++i)
    gradients[i] = gradients[i] ? gradients[i] : full_like(sources[i], 0);
  return gradients;
}

/// What an optimizer knows of one tensor.
struct Inputs {
  Value rate, count, x, gradient;
  Values states;
};

/// Applies `update` to each tensor. The inputs are the rate, the update count, all tensors, all
/// gradients, and `states` lists of optimizer state. `update` returns the new tensor and then its
/// new states.
Values each_tensor(Node& node, size_t states, const std::function<Values(const Inputs&)>& update) {
  const Values all = node.all_inputs();
  const size_t tensors = all.size() < 2 ? 0 : (all.size() - 2) / (2 + states);
  if (tensors == 0 || all.size() != 2 + tensors * (2 + states))
    fail("it needs 2 inputs, and then {} for each tensor", 2 + states);
  Values outputs(tensors * (1 + states));
  for (size_t i = 0; i < tensors; ++i) {
    const Value x = all[2 + i];
    Inputs own{cast(all[0], x.dtype()),
               cast(all[1], x.dtype()),
               x,
               all[2 + tensors + i] + node.number("norm_coefficient", 0) * x,
               {}};
    for (size_t j = 0; j < states; ++j) own.states.push_back(all[2 + (2 + j) * tensors + i]);
    const Values results = update(own);
    for (size_t j = 0; j <= states; ++j) outputs[j * tensors + i] = results[j];
  }
  return outputs;
}

Values adagrad(Node& node) {
  return each_tensor(node, 1, [&](const Inputs& in) {
    const Value squares = in.states[0] + square(in.gradient);
    const Value rate = in.rate / (1 + in.count * node.number("decay_factor", 0));
    return Values{in.x - rate * in.gradient / (sqrt(squares) + node.number("epsilon", 1e-6F)),
                  squares};
  });
}

Values momentum(Node& node) {
  return each_tensor(node, 1, [&](const Inputs& in) {
    const double alpha = node.number("alpha");
    const Value velocity =
        alpha * in.states[0] + select(in.count > 0, node.number("beta") * in.gradient, in.gradient);
    const bool looks_ahead = node.choice("mode", {"standard", "nesterov"}) == 1;
    return Values{in.x - in.rate * (looks_ahead ? in.gradient + alpha * velocity : velocity),
                  velocity};
  });
}

Values adam(Node& node) {
  return each_tensor(node, 2, [&](const Inputs& in) {
    const double alpha = node.number("alpha", 0.9F), beta = node.number("beta", 0.999F);
    const Value first = alpha * in.states[0] + (1 - alpha) * in.gradient;
    const Value second = beta * in.states[1] + (1 - beta) * square(in.gradient);
    const auto bias = [&](double decay) {
      return select(in.count > 0, 1 - pow(full_like(in.count, decay), in.count), 1);
    };
    const Value change = in.rate * (sqrt(bias(beta)) / bias(alpha)) * first /
                         (sqrt(second) + node.number("epsilon", 1e-6F));
    return Values{(in.x - change) * (1 - node.number("norm_coefficient_post", 0)), first, second};
  });
}

}  // namespace

void add_training(Registry& registry) {
  const std::string domain = "ai.onnx.preview.training.";
  registry.add(domain + "Gradient", "d", gradient);
  registry.add(domain + "Adagrad", "d", adagrad);
  registry.add(domain + "Momentum", "d", momentum);
  registry.add(domain + "Adam", "d", adam);
}

}  // namespace onnxgrad::onnx
