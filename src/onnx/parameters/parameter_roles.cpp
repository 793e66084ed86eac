// A forward pass classifies where each value comes from (Source). A backward pass then collects
// what it is used for (Use).
#include "onnx/parameters/parameter_roles.hpp"

#include "core/shape.hpp"
#include "onnx/edit/structure.hpp"
#include "onnx/lower/registry.hpp"
#include "onnx/parameters/pytorch_metadata.hpp"

namespace onnxgrad::onnx {
namespace {

enum class Source : uint8_t {
  Constant,
  Input,  // A graph input that has at most been moved and rescaled.
  /// A matmul or convolution with a constant operand.
  Product,
  Moment,         // Arithmetic on means.
  Deviation,      // The square root of a Moment.
  Normalized,     // A quotient by a Deviation, or a multiple of such a quotient.
  Probabilities,  // The probabilities of a softmax.
  Other
};

bool is_arithmetic(const NodeProto& node) {
  return node.inputs.size() == 2 &&
         (node.is("Add") || node.is("Sub") || node.is("Mul") || node.is("Div"));
}

bool is_matmul_or_conv(const NodeProto& node) {
  return node.is("MatMul") || node.is("Gemm") || node.is("Conv") || node.is("ConvTranspose");
}

bool is_square(const NodeProto& node) {
  return node.inputs.size() == 2 &&
         (node.is("Pow") || (node.is("Mul") && node.inputs[0] == node.inputs[1]));
}

Role role_of(const NodeProto& node, size_t input) {
  const std::shared_ptr<const Operator> entry = registry().find(node);
  if (entry == nullptr) return Role::Data;
  const Attribute* target = node.is("Cast") ? node.find("to") : nullptr;
  if (target != nullptr && !target->integers.empty() &&
      !is_float(dtype_numbered(target->integers[0]))) {
    return Role::Setting;
  }
  return entry->role(input);
}

class Analysis {
 public:
  explicit Analysis(const GraphProto& graph) {
    trace_sources(graph, Source::Input);
    trace_uses(graph, true);
  }
  Uses uses;

 private:
  /// The Source of a node's result, if it neither moves a value nor multiplies by a weight.
  Source computed_by(const NodeProto& node) {
    const auto count = [&](Source source) {
      return std::ranges::count(node.inputs, source,
                                [&](const auto& name) { return sources_[name]; });
    };
    if (node.is("Softmax")) return Source::Probabilities;
    if (node.is("ReduceMean")) return Source::Moment;
    if (node.is("Sqrt") && count(Source::Moment) > 0) return Source::Deviation;
    const bool divides = (node.is("Div") || node.is("Reciprocal")) && !node.inputs.empty();
    if ((divides && sources_[node.inputs.back()] == Source::Deviation) ||
        (node.is("Mul") && count(Source::Normalized) > 0))
      return Source::Normalized;
    const bool has_only_moments =
        count(Source::Moment) + count(Source::Constant) == std::ssize(node.inputs);
    return (is_arithmetic(node) || node.is("Max")) && has_only_moments ? Source::Moment
                                                                       : Source::Other;
  }

  /// Whether it only moves its data, or multiplies it by constants.
  bool is_linear(const NodeProto& node) {
    if (node.inputs.empty()) return false;
    const auto variables = std::ranges::count_if(
        node.inputs, [&](const std::string& name) { return sources_[name] != Source::Constant; });
    return role_of(node, 0) == Role::Moved || node.is("Pad") || node.is("Neg") ||
           node.is("Gather") ||
           (variables == 1 && (is_matmul_or_conv(node) || node.is("Mul") || node.is("Div")));
  }

  /// Marks the values that hold quantized integers, and the scale that DynamicQuantizeLinear
  /// computes for them.
  void trace_quantized(const NodeProto& node) {
    if (node.outputs.empty() || node.inputs.empty()) return;
    const bool passes = role_of(node, 0) == Role::Moved || node.is("Gather") || node.is("Sub");
    if (node.is("DynamicQuantizeLinear")) {
      quantized_.insert(node.outputs.begin(), node.outputs.end());
    } else if (node.is("MatMulInteger") || node.is("ConvInteger") ||
               (passes && quantized_.contains(node.inputs[0]))) {
      quantized_.insert(node.outputs[0]);
    }
  }

  void trace_sources(const GraphProto& graph, Source of_inputs) {
    for (const ValueInfo& input : graph.inputs) {
      sources_[input.name] = of_inputs;
      if (of_inputs == Source::Input) linear_.insert(input.name);
    }
    for (const auto& tensor : graph.initializers) {
      sources_[tensor->name] = Source::Constant;
      if (is_quantized_type(tensor->dtype)) quantized_.insert(tensor->name);
    }
    for (const NodeProto& node : graph.nodes) {
      trace_quantized(node);
      const auto is_fed = [&](const std::string& name) { return linear_.contains(name); };
      if (is_linear(node) && std::ranges::any_of(node.inputs, is_fed))
        linear_.insert(node.outputs.begin(), node.outputs.end());
      Source source = Source::Constant;
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        const Source own = sources_[node.inputs[i]];
        const Role role = role_of(node, i);
        if (own == Source::Constant || (role == Role::Setting && i > 0)) continue;
        const bool keeps = role == Role::Moved || (is_arithmetic(node) && own == Source::Input);
        source = keeps && source == Source::Constant ? own : Source::Other;
      }
      if (is_matmul_or_conv(node)) {
        const auto is_constant = [&](const std::string& name) {
          return sources_[name] == Source::Constant;
        };
        if (std::ranges::any_of(node.inputs, is_constant)) source = Source::Product;
      }
      if (source == Source::Other) source = computed_by(node);
      for (const Attribute& attribute : node.attributes) {
        if (!attribute.graph) continue;
        trace_sources(*attribute.graph, Source::Other);
        source = Source::Other;
      }
      for (const std::string& name : node.outputs) {
        if (!name.empty()) sources_[name] = source;
      }
    }
  }

  void trace_uses(const GraphProto& graph, bool has_gradient) {
    for (const ValueInfo& output : graph.outputs) {
      Use& use = uses[output.name];
      use.is_read = use.after_input = use.bypasses_magnitude = use.bypasses_sum = true;
      use.has_gradient |= has_gradient;
    }
    for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
      Use result;
      for (const std::string& name : node->outputs) {
        if (!name.empty()) inherit(result, uses[name]);
      }
      if (!result.is_read) continue;
      const std::shared_ptr<const Operator> entry = registry().find(*node);
      result.feeds_layer |= entry && !entry->weight_attributes.empty();
      for (const Attribute& attribute : node->attributes) {
        if (attribute.graph) trace_uses(*attribute.graph, result.has_gradient);
      }
      for (size_t i = 0; i < node->inputs.size(); ++i) {
        const Role role = role_of(*node, i);
        if (sources_[node->inputs[i]] == Source::Constant && !node->inputs[i].empty() &&
            (role == Role::Weight || role == Role::Affine)) {
          result.feeds_layer = true;
        }
      }
      for (size_t i = 0; i < node->inputs.size(); ++i) trace_use(*node, i, result);
    }
  }

  static void inherit(Use& use, const Use& from) {
    for (bool Use::*flag :
         {&Use::is_read, &Use::has_gradient, &Use::as_weight, &Use::as_affine, &Use::as_bias,
          &Use::in_spelled_norm, &Use::as_scatter_base, &Use::weights_softmax_output,
          &Use::as_divisor_or_offset, &Use::as_placeholder, &Use::feeds_layer, &Use::after_input,
          &Use::as_quantization_scale, &Use::as_table, &Use::as_matrix, &Use::as_spectrogram_filter,
          &Use::bypasses_magnitude, &Use::bypasses_sum}) {
      use.*flag |= from.*flag;
    }
    use.readers.insert(use.readers.end(), from.readers.begin(), from.readers.end());
  }

  /// Propagates the `bypasses_` flags backwards. A magnitude is re^2 + im^2, or its square root.
  void trace_magnitude(const NodeProto& node, Use& use, const Use& result) {
    const bool sums = (node.is("Add") || node.is("ReduceSum")) && result.feeds_layer;
    use.bypasses_sum |= !sums && (role_of(node, 0) != Role::Moved || result.bypasses_sum);
    if (is_square(node)) {
      use.bypasses_magnitude |= result.bypasses_sum;
    } else if (node.is("ReduceL2") || node.is("ReduceSumSquare")) {
      use.bypasses_magnitude |= !result.feeds_layer;
    } else {
      use.bypasses_magnitude |= !is_linear(node) || result.bypasses_magnitude;
    }
  }

  void trace_use(const NodeProto& node, size_t index, const Use& result) {
    Use& use = uses[node.inputs[index]];
    const Role role = role_of(node, index);
    const bool is_constant = sources_[node.inputs[index]] == Source::Constant;
    use.is_read = true;
    use.as_statistic |= role == Role::Statistic;
    if (role == Role::Setting || role == Role::Statistic) return;
    use.has_gradient |= result.has_gradient;
    use.feeds_layer |= result.feeds_layer;
    if (!is_constant) return trace_magnitude(node, use, result);
    for (std::string& name : names_as_read(node, index)) use.readers.push_back(std::move(name));
    if (role == Role::Moved) {
      inherit(use, result);
      std::ranges::sort(use.readers);
      use.readers.erase(std::unique(use.readers.begin(), use.readers.end()), use.readers.end());
      return;
    }
    const Source other = is_arithmetic(node) ? sources_[node.inputs[1 - index]] : Source::Other;
    use.as_weight |= role == Role::Weight;
    use.as_affine |= role == Role::Affine;
    use.as_quantization_scale |=
        is_arithmetic(node) && !node.is("Add") && quantized_.contains(node.inputs[1 - index]);
    use.as_table |= index == 0 && node.is("Gather");
    use.as_matrix |= index == 1 && (node.is("MatMul") || node.is("Gemm"));
    use.as_spectrogram_filter |=
        is_matmul_or_conv(node) && !result.bypasses_magnitude && linear_.contains(node.outputs[0]);
    use.as_bias |= node.is("Add") && other == Source::Product;
    use.in_spelled_norm |= (node.is("Mul") || node.is("Add")) && other == Source::Normalized;
    use.weights_softmax_output |=
        role == Role::Weight && sources_[node.inputs[0]] == Source::Probabilities;
    use.as_scatter_base |= index == 0 && node.op_type.starts_with("Scatter");
    use.as_divisor_or_offset |= index == 1 && (node.is("Div") || node.is("Sub") || node.is("Pow"));
    const bool recurs = node.is("LSTM") || node.is("GRU") || node.is("RNN");
    use.as_placeholder |= node.is("InstanceNormalization") || (recurs && index > 4);
    use.as_placeholder |= index == 0 && (node.is("MatMul") || node.is("Gemm")) &&
                          node.inputs.size() > 1 && sources_[node.inputs[1]] == Source::Constant;
    use.convolves |= index == 1 && (node.is("Conv") || node.is("ConvTranspose"));
    use.after_input |= other != Source::Input || !result.feeds_layer;
  }

  std::unordered_map<std::string_view, Source> sources_;
  Names linear_;  // The values that are linear functions of a graph input.
  Names quantized_;
};

}  // namespace

Uses find_uses(const GraphProto& graph) { return Analysis(graph).uses; }

}  // namespace onnxgrad::onnx
