// Batch, layer, RMS, instance, group and other normalizations.
#include "onnx/lower/node.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

double epsilon_of(Node& node) {
  node.attribute("stash_type");  // Statistics are always at least float32.
  return node.number("epsilon", 1e-5F);
}

/// Input `index`, shaped to broadcast along axis 1 of `x`.
Value per_channel(Node& node, size_t index, Value x) {
  const Value given = node.input(index);
  if (given.size() != x.size(1)) {
    fail("there are {} channels, but input {} has the shape {}", x.size(1), index, given.shape());
  }
  Shape shape(x.rank(), 1);
  shape[1] = x.size(1);
  return cast(reshape(given, shape), wide(x.dtype()));
}

Values batch_normalization(Node& node) {
  if (node.input(0).rank() == 0) fail("its input is a scalar, which has no channels");
  Value x = node.input(0).rank() == 1 ? unsqueeze(node.input(0), 1) : node.input(0);
  // Unless it is spatial, each position of each channel has its own statistics.
  if (!node.flag("spatial", true) && node.input(1).size() != x.size(1))
    x = join_axes(x, 1, x.rank() - 1);
  const auto channel = [&](size_t index) { return per_channel(node, index, x); };
  const auto restored = [&](Value y) { return reshape(y, node.input(0).shape()); };
  const double epsilon = epsilon_of(node);
  const double momentum = node.lowering().momentum_for(node.number("momentum", 0.9F));
  const bool as_written =
      node.flag("training_mode", node.opset() < 14 && node.wants(1)) && !node.flag("is_test");
  node.attribute("is_test");
  // A single value has no variance, and would be normalised to zero.
  const bool is_degenerate = node.lowering().adjusts_batch_norms() && x.size() == x.size(1);
  if (!node.is_training([&] { return as_written; }) || is_degenerate) {
    const Value factor = channel(1) * inverse_deviation(channel(4), epsilon);
    const Value y = cast((widen(x) - channel(3)) * factor + channel(2), x.dtype());
    return {restored(y), node.input(3), node.input(4), node.input(3), node.input(4)};
  }
  Axes axes = axis_range(0, x.rank());
  axes.erase(axes.begin() + 1);
  const Normalized result = normalize(x, channel(1), channel(2), {axes, epsilon});
  Values outputs(5, restored(result.y));
  for (const size_t index : {3, 4}) {
    channel(index);
    const Value seen =
        reshape(index == 3 ? result.mean : result.variance, node.input(index).shape());
    const auto blend = [&](Value old) {
      return old * momentum + cast(seen, old.dtype()) * (1 - momentum);
    };
    node.update_statistic(index, blend);
    outputs[index - 2] = blend(node.input(index));
    outputs[index] = cast(seen, node.input(index).dtype());
  }
  return outputs;
}

Values layer_normalization(Node& node) {
  const Value x = node.input(0);
  const Normalization how{axis_range(node.axis("axis", -1, x.rank()), x.rank()), epsilon_of(node)};
  const Normalized result = normalize(x, node.input(1), node.optional(2), how);
  const DType stash = node.dtype("stash_type", DType::Float32);
  return {result.y, cast(result.mean, stash),
          cast(inverse_deviation(result.variance, how.epsilon), stash)};
}

Value rms_normalization(Node& node) {
  const Value x = node.input(0);
  const Axes axes = axis_range(node.axis("axis", -1, x.rank()), x.rank());
  return cast(normalize(x, node.input(1), {}, {axes, epsilon_of(node), false}).y,
              node.input(1).dtype());
}

Value instance_normalization(Node& node) {
  const Value x = node.input(0);
  // Exporters write a group norm as an InstanceNormalization of a reshape to [batch, groups, rest].
  if (const Value image = x.node().op == Op::Reshape ? x.operand(0) : x;
      x.rank() == 3 && image.rank() >= 3 && image.shape() != x.shape() && x.size() > 0 &&
      image.size(0) == x.size(0) && image.size(1) % x.size(1) == 0) {
    return reshape(normalize_groups(image, per_channel(node, 1, x), per_channel(node, 2, x),
                                    x.size(1), epsilon_of(node))
                       .y,
                   x.shape());
  }
  return normalize(x, per_channel(node, 1, x), per_channel(node, 2, x),
                   {axis_range(2, x.rank()), epsilon_of(node)})
      .y;
}

Value group_normalization(Node& node) {
  return normalize_groups(node.input(0), node.input(1), node.input(2), node.integer("num_groups"),
                          epsilon_of(node))
      .y;
}

Value lp_normalization(Node& node) {
  const Value x = widen(node.input(0));
  const Axes axes{node.axis("axis", -1, x.rank())};
  const int64_t power = node.integer("p", 2);
  if (power != 1 && power != 2) fail("p is {}, but must be 1 or 2", power);
  const Value total = sum(power == 1 ? abs(x) : square(x), axes);
  const Value safe = select(equal(total, 0), 1, total);
  return cast(x / (power == 1 ? safe : sqrt(safe)), node.input(0).dtype());
}

Value local_response_normalization(Node& node) {
  const Value x = widen(node.input(0));
  const int64_t size = node.integer("size"), channels = x.size(1);
  if (size < 1) fail("size is {}, but must be at least 1", size);
  const int64_t before = std::min((size - 1) / 2, channels), after = std::min(size / 2, channels);
  const Value squares = pad_axis(square(x), 1, before, after);
  Value total = full_like(x, 0);
  for (int64_t i = 0; i <= before + after; ++i) total = total + slice(squares, 1, i, channels);
  const Value base =
      node.number("bias", 1) + total * (node.number("alpha", 1e-4F) / static_cast<double>(size));
  return cast(x * exp(log(base) * -node.number("beta", 0.75)), node.input(0).dtype());
}

Value mean_variance_normalization(Node& node) {
  const Value x = widen(node.input(0));
  const Integers given = node.integers("axes").value_or(Integers{0, 2, 3});
  const Axes axes = given.empty() ? axis_range(0, x.rank()) : normalize_axes(given, x.rank());
  const Value centered = x - mean(x, axes);
  const Value deviation = root_of_sum(mean(square(centered), axes), 2);
  return cast(centered / (deviation + node.number("epsilon", 1e-9F)), node.input(0).dtype());
}

}  // namespace

void add_normalizations(Registry& registry) {
  registry.add("BatchNormalization", "daar", batch_normalization);
  registry.add("LayerNormalization", "da", layer_normalization);
  registry.add("RMSNormalization", "da", rms_normalization);
  registry.add("InstanceNormalization", "da", instance_normalization);
  registry.add("GroupNormalization", "da", group_normalization);
  registry.add("LRN", "d", local_response_normalization);
  registry.add("MeanVarianceNormalization", "d", mean_variance_normalization);
  registry.add("LpNormalization", "d", lp_normalization);
}

}  // namespace onnxgrad::onnx
