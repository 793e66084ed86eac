// Each fused node becomes its layer, an Add for any extra addend, and its activation or attention.
#include "onnx/edit/unfuse.hpp"

#include "core/fail.hpp"
#include "core/shape.hpp"
#include "onnx/edit/editing.hpp"
#include "onnx/io/fields.hpp"
#include "onnx/io/proto_builders.hpp"

namespace onnxgrad::onnx {
namespace {

/// Maps each fused operator to the one that remains without the activation.
const std::map<std::string, std::string> kFusedLayers{
    {"com.microsoft.FusedConv", "Conv"},
    {"com.microsoft.FusedGemm", "Gemm"},
    {"com.microsoft.FusedMatMulActivation", "com.microsoft.FusedMatMul"},
    {"com.microsoft.GemmFastGelu", "MatMul"}};

/// ONNX Runtime's fused dynamically quantized matmuls, with and without the DynamicQuantizeLinear.
bool is_quantized_product(const NodeProto& node) {
  return node.outputs.size() == 1 &&
         ((node.full_type() == "com.microsoft.DynamicQuantizeMatMul" && node.inputs.size() >= 3) ||
          (node.full_type() == "com.microsoft.MatMulIntegerToFloat" && node.inputs.size() >= 4));
}

bool is_quantized_attention(const NodeProto& node) {
  return node.full_type() == "com.microsoft.QAttention" && node.inputs.size() >= 5 &&
         !node.outputs.empty();
}

bool is_about_activation(const Attribute& attribute) {
  return attribute.name.starts_with("activation");
}

class Unfuser {
 public:
  explicit Unfuser(const ModelProto& model) : opsets_(model.opsets), wiring_(model.graph) {}

  void unfuse(GraphProto& graph) {
    for (NodeProto& node : std::exchange(graph.nodes, {})) {
      for (const Attribute& attribute : node.attributes) {
        if (attribute.graph) unfuse(*attribute.graph);
      }
      if (kFusedLayers.contains(node.full_type()) && node.inputs.size() >= 2 &&
          node.outputs.size() == 1) {
        within(node.label(), [&] { spell_out(node, graph); });
      } else if (is_quantized_product(node)) {
        spell_out_quantized(node, graph);
      } else if (is_quantized_attention(node)) {
        spell_out_attention(node, graph);
      } else {
        graph.nodes.push_back(std::move(node));
      }
    }
  }

 private:
  /// Returns a function that appends a node to `graph` and returns the name of its output.
  auto adder(const NodeProto& fused, GraphProto& graph) {
    return [&](std::string_view type, std::vector<std::string> inputs,
               const NodeAttributes& attributes = {}) {
      NodeProto& node = graph.nodes.emplace_back(make_node(
          type, std::move(inputs), {wiring_.new_name(fused.outputs[0] + "_part")}, attributes));
      node.opset = opsets_[node.domain];
      return node.outputs[0];
    };
  }

  void spell_out_quantized(const NodeProto& fused, GraphProto& graph) {
    const auto add = adder(fused, graph);
    // The input and the weight, their scales, their zero points, and the bias.
    std::vector<std::string> given = fused.inputs;
    if (fused.op_type == "DynamicQuantizeMatMul") {
      given.resize(5);
      const std::string x = add("DynamicQuantizeLinear", {given[0]}),
                        scale = wiring_.new_name(x + "_scale"),
                        zero = wiring_.new_name(x + "_zero");
      graph.nodes.back().outputs = {x, scale, zero};
      given = {x, given[1], scale, given[2], zero, given[3], given[4]};
    }
    given.resize(7);
    const std::string product = add("MatMulInteger", {given[0], given[1], given[4], given[5]});
    NodeProto& layer = graph.nodes.back();
    set_text(layer.rest, field::Node::Name, layer.name = fused.name);
    const std::string scaled =
        add("Mul", {add("Cast", {product}, {{"to", static_cast<int64_t>(DType::Float32)}}),
                    add("Mul", {given[2], given[3]})});
    if (!given[6].empty()) add("Add", {scaled, given[6]});
    graph.nodes.back().outputs = fused.outputs;
  }

  /// QAttention is a quantized product that makes Q, K and V, and then MultiHeadAttention. That has
  /// the keys and values of a cache apart, where QAttention stacks them.
  void spell_out_attention(const NodeProto& fused, GraphProto& graph) {
    const auto add = adder(fused, graph);
    const auto new_name = [&](const char* suffix) {
      return wiring_.new_name(fused.outputs[0] + suffix);
    };
    const auto constant = [&](const Tensor& value) {
      return add("Constant", {}, {{"value", value}});
    };
    std::vector<std::string> given = fused.inputs;
    given.resize(9);
    NodeProto product = make_node(
        "com.microsoft.MatMulIntegerToFloat",
        {given[0], given[1], given[3], given[4], given[6], given[7], given[2]}, {new_name("_qkv")});
    product.name = fused.name;
    spell_out_quantized(product, graph);
    NodeAttributes thirds{{"axis", int64_t{2}}};
    if (opsets_[""] >= 18) thirds["num_outputs"] = int64_t{3};
    std::vector<std::string> inputs{add("Split", product.outputs, thirds), new_name("_key"),
                                    new_name("_value")};
    graph.nodes.back().outputs = inputs;
    inputs.insert(inputs.end(), {"", given[5], ""});
    for (int i = 0; i < 2 && !given[8].empty(); ++i)
      inputs.push_back(add("Gather", {given[8], constant(Tensor::scalar(DType::Int64, i))}));
    add("com.microsoft.MultiHeadAttention", inputs);
    NodeProto& attention = graph.nodes.back();
    // MultiHeadAttention lacks two flags. If one is set, it stays, and lowering refuses it.
    std::ranges::remove_copy_if(
        fused.attributes, std::back_inserter(attention.attributes), [&](const Attribute& each) {
          return (each.name == "do_rotary" || each.name == "past_present_share_buffer") &&
                 integer_of(fused, each.name) == 0;
        });
    attention.outputs = {fused.outputs[0]};
    if (fused.outputs.size() < 2 || fused.outputs[1].empty()) return;
    std::vector<std::string> present{new_name("_keys"), new_name("_values")};
    attention.outputs.insert(attention.outputs.end(), present.begin(), present.end());
    for (std::string& name : present) {
      name = opsets_[""] < 13
                 ? add("Unsqueeze", {name}, {{"axes", std::vector<int64_t>{0}}})
                 : add("Unsqueeze", {name, constant(Tensor::zeros(DType::Int64, {1}))});
    }
    add("Concat", present, {{"axis", int64_t{0}}});
    graph.nodes.back().outputs = {fused.outputs[1]};
  }

  void spell_out(const NodeProto& fused, GraphProto& graph) {
    const auto add = adder(fused, graph);
    const std::string& layer = kFusedLayers.at(fused.full_type());
    const size_t own = std::min<size_t>(fused.inputs.size(), layer == "MatMul" ? 2 : 3);
    std::string x =
        add(layer, {fused.inputs.begin(), fused.inputs.begin() + static_cast<ptrdiff_t>(own)});
    NodeProto& first = graph.nodes.back();
    set_text(first.rest, field::Node::Name, first.name = fused.name);
    std::ranges::remove_copy_if(fused.attributes, std::back_inserter(first.attributes),
                                is_about_activation);
    if (own < fused.inputs.size() && !fused.inputs[own].empty())
      x = add("Add", {x, fused.inputs[own]});

    const Attribute* named = fused.find("activation");
    const std::string activation = layer == "MatMul" ? "com.microsoft.FastGelu"
                                   : named != nullptr && !named->texts.empty() ? named->texts[0]
                                                                               : "";
    const std::vector<float> numbers = parameters_of(fused);
    std::vector<std::string> inputs{x};
    NodeAttributes attributes;
    for (size_t i = 0; i < std::min<size_t>(numbers.size(), 2); ++i) {
      if (activation != "Clip") {
        attributes[i == 0 ? "alpha" : activation == "Selu" ? "gamma" : "beta"] = double{numbers[i]};
      } else if (opsets_[""] < 11) {
        attributes[i == 0 ? "min" : "max"] = double{numbers[i]};
      } else {
        inputs.push_back(
            add("Constant", {}, {{"value", Tensor::scalar(DType::Float32, numbers[i])}}));
      }
    }
    if (!activation.empty()) add(activation, inputs, attributes);
    graph.nodes.back().outputs = fused.outputs;
  }

  /// The activation's parameters. FusedConv has them in one list, and the matmuls in one attribute
  /// each.
  static std::vector<float> parameters_of(const NodeProto& fused) {
    std::vector<float> numbers;
    for (const char* name :
         {"activation_params", "activation_alpha", "activation_beta", "activation_gamma"}) {
      if (const Attribute* given = fused.find(name))
        numbers.insert(numbers.end(), given->floats.begin(), given->floats.end());
    }
    return numbers;
  }

  Opsets opsets_;
  Wiring wiring_;  // Only for new names.
};

}  // namespace

void unfuse_layers(ModelProto& model) {
  bool has_fused = false;
  each_node(model.graph, [&](const NodeProto& node) {
    has_fused = has_fused || (!node.is_standard() &&
                              (kFusedLayers.contains(node.full_type()) ||
                               is_quantized_product(node) || is_quantized_attention(node)));
    if (node.domain == "com.microsoft.nchwc") {
      fail(
          "ONNX Runtime has laid it out for one kind of CPU ({}). Use the original file, or save "
          "it "
          "with ORT_ENABLE_EXTENDED in place of ORT_ENABLE_ALL",
          node.label());
    }
  });
  if (has_fused) Unfuser(model).unfuse(model.graph);
}

}  // namespace onnxgrad::onnx
