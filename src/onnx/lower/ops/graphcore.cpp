// Lowers ai.graphcore, the operator domain of Graphcore's PopART.
#include "onnx/lower/ops/graphcore.hpp"

#include <limits>

#include "graph/builders/labels.hpp"
#include "onnx/io/node_writer.hpp"
#include "onnx/lower/ops/float8.hpp"
#include "passes/loss_scaling.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

Value data(Node& node, size_t index = 0) {
  const Value x = node.input(index);
  if (!is_float(x.dtype()) || is_float8(x.dtype())) {
    fail("input {} must be a float of 16 bits or more, but is {}", index, x.dtype());
  }
  return x;
}

Value scale(Node& node) {
  const Value x = data(node);
  const double factor = node.number("scale", 1);
  return factor == 1 ? x : cast(widen(x) * factor, x.dtype());
}

Value loss_scale_update(Node& node) {
  const Value factor = node.input(0);
  const Value counts = node.input(1);
  const DType dtype = node.dtype("updateFactorDType", factor.dtype());
  for (const auto& [name, given] :
       {std::pair("the factor", factor.dtype()), {"updateFactorDType", dtype}}) {
    if (given != DType::Float16 && given != DType::Float32)
      fail("{} must be float16 or float32, but is {}", name, given);
  }
  if (factor.size() != 1)
    fail("the factor must have one element, but has the shape {}", factor.shape());
  if (counts.dtype() != DType::UInt32)
    fail("the counts must be uint32, but are {}", counts.dtype());
  if (counts.shape() != Shape{2})
    fail("the counts must have the shape [2], but have {}", counts.shape());
  const Value old = widen(reshape(factor, {}));
  const Value falls = is_too_high(pick(counts, 0, 0), pick(counts, 0, 1), kLossScaleThreshold);
  const Value next = cast(select(falls, old * 0.5, old * 2), dtype);
  const Value fits =
      logical_and(abs(next) > 0, abs(next) < std::numeric_limits<double>::infinity());
  return stop_gradient(select(fits, next, cast(old, dtype)));
}

Value flip_weights(Node& node) {
  const Value weight = data(node);
  const int64_t groups = node.integer("group", 1);
  if (weight.rank() < 3)
    fail("the weight must have a spatial axis, but has the shape {}", weight.shape());
  if (groups < 1 || weight.size(0) % groups != 0) {
    fail("group is {}, which does not divide the {} output channels of the weight {}", groups,
         weight.size(0), weight.shape());
  }
  Shape shape = weight.shape();
  const int64_t filters = shape[0] / groups, channels = shape[1];
  const Value grouped =
      reshape(weight, {groups, filters, channels, element_count(std::span(shape).subspan(2))});
  const bool regroups = node.flag("groupReshape");
  shape[0] = regroups ? groups * channels : channels;
  shape[1] = regroups ? filters : groups * filters;
  return reshape(flip(transpose(grouped, {0, 2, 1, 3}), 3), shape);
}

DType target_of(Node& node, bool float8) {
  if (node.attribute("to") == nullptr) fail("the attribute \"to\" is missing");
  const DType dtype = cast_target(node.proto());
  if (!is_float(dtype) || is_float8(dtype) != float8) {
    const Attribute& to = *node.attribute("to");
    fail("\"to\" must be {}, but is {}", float8 ? "an FP8 type" : "a float of 16 bits or more",
         dtype != DType::Undefined
             ? std::string(name_of(dtype))
             : fmt::format("{}{}", fmt::join(to.texts, ""), fmt::join(to.integers, "")));
  }
  return dtype;
}

Value scale_then_cast(Node& node) {
  const Value x = widen(data(node));
  return saturating_cast(x * cast(scale_from_log2(node, 1), x.dtype()), target_of(node, true));
}

Value cast_then_scale(Node& node) {
  const Value x = node.input(0);
  if (!is_float8(x.dtype())) fail("input 0 must be FP8, but is {}", x.dtype());
  return cast(widen(x) * scale_from_log2(node, 1), target_of(node, false));
}

Values group_norm(Node& node) {
  const Value x = data(node);
  const int64_t groups = node.integer("num_groups");
  for (const size_t index : {1, 2}) {
    if (data(node, index).shape() != Shape{x.size(1)}) {
      fail("there are {} channels, but input {} has the shape {}", x.size(1), index,
           node.input(index).shape());
    }
  }
  const double epsilon = node.number("epsilon", 1e-5F);
  const Normalized result = normalize_groups(x, node.input(1), node.input(2), groups, epsilon);
  const auto listed = [&](Value each) { return cast(reshape(each, {each.size()}), x.dtype()); };
  return {result.y, listed(result.mean), listed(inverse_deviation(result.variance, epsilon))};
}

/// Applies the node's reduction. A mean divides by `count`.
Value reduced(Node& node, Value losses, Operand count) {
  const size_t reduction = node.choice("reduction", {"Mean", "Sum", "None"});
  if (reduction < 2) losses = sum_all(losses);
  return cast(reduction == 0 ? losses / count : losses, node.input(0).dtype());
}

Value reduced(Node& node, Value losses) {
  return reduced(node, losses, static_cast<double>(std::max<int64_t>(losses.size(), 1)));
}

Value nll(Node& node) {
  const Value scores = data(node);
  const Value given = node.input(1);
  if (!is_integer(given.dtype())) fail("the labels must be integers, but are {}", given.dtype());
  if (scores.rank() == 0 ||
      !std::ranges::equal(given.shape(), std::span(scores.shape()).first(scores.rank() - 1))) {
    fail("the labels {} do not fit the probabilities {}", given.shape(), scores.shape());
  }
  std::optional<int64_t> ignored;
  if (node.proto().find("ignoreIndex") != nullptr) ignored = node.integer("ignoreIndex");
  const Labels labels = checked_labels(given, scores.size(-1), ignored, {}, wide(scores.dtype()));
  const Value chosen =
      widen(squeeze(gather_along(scores, unsqueeze(labels.classes, -1), scores.rank() - 1), -1));
  const Value logarithm =
      node.flag("inputIsLogProbability") ? chosen : log(select(labels.valid, chosen, 1));
  return reduced(node, labels.weigh(-logarithm), maximum(sum_all(labels.weights), 1));
}

}  // namespace

void add_graphcore(Registry& registry) {
  const auto add = [&](const char* name, const char* roles, auto lower) {
    Operator& entry = registry.add(fmt::format("{}.{}", kGraphcore, name), roles, lower);
    entry.definition = graphcore_form(name);
    entry.takes_compact = true;  // Each refuses what it does not take.
  };
  add("Scale", "m", scale);
  add("AutoLossScaleProxy", "m",
      [](Node& node) { return node.lowering().tracked(data(node), node.proto().outputs[0]); });
  add("LossScaleUpdate", "s", loss_scale_update);
  add("ConvFlipWeights", "m", flip_weights);
  add("Pow2ScaleThenCast", "ms", scale_then_cast);
  add("CastThenPow2Scale", "ms", cast_then_scale);
  add("Detach", "s", [](Node& node) { return stop_gradient(data(node)); });
  add("Gelu", "d", [](Node& node) { return gelu(data(node), true); });
  add("GeluErf", "d", [](Node& node) { return gelu(data(node), false); });
  add("GroupNormalization", "da", group_norm);
  add("Nll", "ds", nll);
  add("L1", "d",
      [](Node& node) { return reduced(node, node.number("lambda", 1) * abs(widen(data(node)))); });
  add("IdentityLoss", "d", [](Node& node) { return reduced(node, widen(data(node))); });
}

}  // namespace onnxgrad::onnx
