// Expansions of PopART's operators into standard ones, for export. They hold for any shapes, use
// old opsets where they can, and compute in float32 or wider, which every runtime supports.
#include <limits>
#include <numbers>

#include "core/fail.hpp"
#include "core/narrow.hpp"
#include "onnx/io/node_writer.hpp"
#include "onnx/io/proto_builders.hpp"
#include "onnx/lower/ops/graphcore.hpp"

namespace onnxgrad::onnx {
namespace {

using Integers = std::vector<int64_t>;

class Call {
 public:
  Call(const Symbols& inputs, const NodeAttributes& attributes)
      : inputs_(inputs), attributes_(attributes) {}

  Symbol input(size_t index) const {
    if (index >= inputs_.size() || !inputs_[index]) fail("input {} is missing", index);
    return inputs_[index];
  }
  bool has(const char* name) const { return attributes_.contains(name); }
  template <class T>
  T get(const char* name, T fallback) const {
    if (!has(name)) return fallback;
    const auto* found = std::get_if<T>(&attributes_.at(name));
    if (found == nullptr) fail("the attribute \"{}\" has the wrong type", name);
    return *found;
  }
  int64_t integer(const char* name, int64_t fallback = 0) const { return get(name, fallback); }
  DType target() const { return cast_target(make_node("Cast", {}, {}, attributes_)); }
  Symbol list(const Integers& values) const {
    return input(0).constant(Tensor::from({std::ssize(values)}, values));
  }

 private:
  const Symbols& inputs_;
  const NodeAttributes& attributes_;
};

Symbol cast(const Symbol& x, DType dtype) {
  if (dtype == DType::Undefined) fail("it names no type that is supported");
  return x.dtype() == dtype ? x : call("Cast", {x}, {{"to", static_cast<int64_t>(dtype)}});
}
Symbol widen(const Symbol& x) { return is_narrow(x.dtype()) ? cast(x, DType::Float32) : x; }
/// Casts `y` back to the type of the first input.
Symbol restored(const Call& node, const Symbol& y) { return cast(y, node.input(0).dtype()); }

Symbol reshape(const Call& node, const Symbol& x, const Integers& shape) {
  return call("Reshape", {x, node.list(shape)});
}
Symbol join(const Symbols& lists) { return call("Concat", lists, {{"axis", 0}}); }
Symbol sizes(const Symbol& x, int64_t first, int64_t end) {
  return call("Slice", {call("Shape", {x})},
              {{"starts", Integers{first}}, {"ends", Integers{end}}});
}

Symbol times_power_of_two(const Symbol& x, const Symbol& exponent) {
  return x * call("Pow", {x.constant(2), cast(exponent, x.dtype())});
}

Symbols identity(const Call& node) { return {node.input(0)}; }

Symbols scale(const Call& node) {
  const double factor = node.get("scale", 1.0);
  return factor == 1 ? identity(node) : Symbols{restored(node, widen(node.input(0)) * factor)};
}

Symbols loss_scale_update(const Call& node) {
  const DType dtype = dtype_numbered(
      node.integer("updateFactorDType", static_cast<int64_t>(node.input(0).dtype())));
  const Symbol old = reshape(node, widen(node.input(0)), {});
  const Symbol counts = cast(node.input(1), DType::Float64);
  const auto bin = [&](int64_t index) {
    return call("Gather", {counts, old.constant(Tensor::from<int64_t>({}, {index}))});
  };
  const Symbol falls =
      call("Greater", {bin(1) * (1 - kLossScaleThreshold), bin(0) * kLossScaleThreshold});
  const Symbol next = call("Where", {falls, old * 0.5, old * 2});
  // Keep the old factor if the new one would round to zero or infinity in `dtype`.
  const bool is_half = dtype == DType::Float16;
  const Symbol size = call("Abs", {next});
  const Symbol fits = call(
      "And",
      {call("Greater", {size, size.constant(is_half ? 0x1p-25 : 0x1.fffffcp-127)}),
       call("Less",
            {size, size.constant(is_half ? 65520 : std::numeric_limits<double>::infinity())})});
  return {cast(call("Where", {fits, next, old}), dtype)};
}

Symbols flip_weights(const Call& node) {
  constexpr int64_t kEnd = std::numeric_limits<int64_t>::max();
  const Symbol weight = node.input(0);
  const int64_t groups = node.integer("group", 1);
  const Symbol filters = sizes(weight, 0, 1), channels = sizes(weight, 1, 2);
  const Symbol own = filters / static_cast<double>(groups);
  const Symbol grouped =
      call("Reshape", {weight, join({node.list({groups}), own, channels, node.list({-1})})});
  const Symbol swapped = call("Transpose", {grouped}, {{"perm", Integers{0, 2, 1, 3}}});
  const Symbol flipped = call(
      "Slice", {swapped, node.list({-1}), node.list({-kEnd}), node.list({3}), node.list({-1})});
  const bool regroups = node.integer("groupReshape") != 0;
  return {call("Reshape", {flipped, join({node.list({-1}), regroups ? own : filters,
                                          sizes(weight, 2, kEnd)})})};
}

Symbols scale_then_cast(const Call& node) {
  const Symbol x = times_power_of_two(widen(node.input(0)), node.input(1));
  // Runtimes differ on what a saturating cast makes of an infinity.
  const double largest = largest_finite(node.target());
  return {cast(call("Clip", {x, x.constant(-largest), x.constant(largest)}), node.target())};
}

Symbols cast_then_scale(const Call& node) {
  return {cast(times_power_of_two(widen(node.input(0)), node.input(1)), node.target())};
}

Symbols gelu(const Call& node) {
  const Symbol x = widen(node.input(0));
  const double slope = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return {restored(node, 0.5 * x * (1 + call("Tanh", {x * (slope + slope * 0.044715 * (x * x))})))};
}

Symbols gelu_erf(const Call& node) {
  const Symbol x = widen(node.input(0));
  return {restored(node, 0.5 * x * (1 + call("Erf", {x * (1 / std::numbers::sqrt2)})))};
}

Symbols group_norm(const Call& node) {
  const Symbol x = widen(node.input(0));
  const auto mean = [](const Symbol& rows) {
    return call("ReduceMean", {rows}, {{"axes", Integers{2}}});
  };
  const auto per_channel = [&](size_t index) {
    return reshape(node, cast(node.input(index), x.dtype()), {-1, 1});
  };
  const Symbol groups = reshape(node, x, {0, node.integer("num_groups", 1), -1});
  const Symbol center = mean(groups);
  const Symbol centered = groups - center;
  const Symbol inverse =
      1 / call("Sqrt", {mean(centered * centered) + node.get<double>("epsilon", 1e-5F)});
  const Symbol channels =
      call("Reshape", {centered * inverse, join({sizes(x, 0, 2), node.list({-1})})});
  return {
      restored(node,
               call("Reshape", {channels * per_channel(1) + per_channel(2), call("Shape", {x})})),
      restored(node, reshape(node, center, {-1})), restored(node, reshape(node, inverse, {-1}))};
}

Symbol total(const Symbol& x) { return call("ReduceSum", {x}, {{"keepdims", 0}}); }

/// Applies the node's reduction. A mean divides by the sum of `weights`, if they are given.
Symbols reduced(const Call& node, const Symbol& losses, const Symbol& weights = {}) {
  const auto reduction = node.get<std::string>("reduction", "Mean");
  if (reduction == "None" || reduction == "Sum")
    return {restored(node, reduction == "Sum" ? total(losses) : losses)};
  if (!weights) return {restored(node, call("ReduceMean", {losses}, {{"keepdims", 0}}))};
  return {restored(node, total(losses) / call("Max", {total(weights), weights.constant(1)}))};
}

Symbols standard_nll(const Call& node) {
  const Symbol scores = widen(node.input(0));
  Symbol labels = cast(node.input(1), DType::Int64);
  Symbol ignored;
  if (node.has("ignoreIndex")) {
    ignored =
        call("Equal", {labels, labels.constant(static_cast<double>(node.integer("ignoreIndex")))});
    labels = call("Where", {ignored, labels.constant(0), labels});
  }
  const Symbol column = call("Unsqueeze", {labels}, {{"axes", Integers{-1}}});
  const Symbol chosen = call("Reshape", {call("GatherElements", {scores, column}, {{"axis", -1}}),
                                         call("Shape", {labels})});
  const Symbol losses =
      -(node.integer("inputIsLogProbability") != 0 ? chosen : call("Log", {chosen}));
  if (!ignored) return reduced(node, losses);
  return reduced(node, call("Where", {ignored, losses.constant(0), losses}),
                 cast(call("Not", {ignored}), losses.dtype()));
}

}  // namespace

Definition graphcore_form(std::string_view name) {
  static const std::map<std::string_view, Symbols (*)(const Call&)> kForms{
      {"Scale", scale},
      {"AutoLossScaleProxy", identity},
      {"LossScaleUpdate", loss_scale_update},
      {"ConvFlipWeights", flip_weights},
      {"Pow2ScaleThenCast", scale_then_cast},
      {"CastThenPow2Scale", cast_then_scale},
      {"Detach", identity},
      {"Gelu", gelu},
      {"GeluErf", gelu_erf},
      {"GroupNormalization", group_norm},
      {"Nll", standard_nll},
      {"L1",
       [](const Call& node) {
         return reduced(node, node.get("lambda", 1.0) * call("Abs", {widen(node.input(0))}));
       }},
      {"IdentityLoss", [](const Call& node) { return reduced(node, widen(node.input(0))); }}};
  return [form = kForms.at(name)](const Symbols& inputs, const NodeAttributes& attributes) {
    return form({inputs, attributes});
  };
}

Definition scaled_fp8_form(const std::string& op) {
  return [op](const Symbols& inputs, const NodeAttributes& attributes) {
    const Call node(inputs, attributes);
    const Symbol product = call(op, {widen(node.input(0)), widen(node.input(1))}, attributes);
    return Symbols{cast(times_power_of_two(product, node.input(2)), DType::Float16)};
  };
}

Definition in_float16_form(const std::string& op, size_t outputs) {
  return [op, outputs](const Symbols& inputs, const NodeAttributes& attributes) {
    Symbols halves;
    for (const Symbol& x : inputs)
      halves.push_back(x && is_float8(x.dtype()) ? cast(x, DType::Float16) : x);
    Symbols results = call_many(op, halves, outputs, attributes);
    for (Symbol& y : results)
      y = call("Cast", {y}, {{"to", static_cast<int64_t>(inputs[0].dtype())}, {"saturate", 0}});
    return results;
  };
}

}  // namespace onnxgrad::onnx
