// Layers of the main graph are listed first, in graph order. Those inside subgraphs or fused
// attention follow, and are identified only by their weight.
#include "onnx/edit/layers.hpp"

#include "core/fail.hpp"
#include "core/shape.hpp"
#include "onnx/edit/editing.hpp"
#include "onnx/parameters/parameter_rules.hpp"

namespace onnxgrad::onnx {
namespace {

/// Moves the layer's input and result out to the float values around a dynamically quantized layer:
/// DynamicQuantizeLinear, the integer operator, Cast, and Mul by the scales. False if it has
/// another form.
bool find_float_ends(const GraphProto& graph, const Wiring& wiring, Layer& layer) {
  const NodeProto* quantizer = wiring.maker(layer.input);
  if (quantizer == nullptr || !quantizer->is("DynamicQuantizeLinear") || quantizer->inputs.empty())
    return false;
  layer.input = quantizer->inputs[0];
  layer.weight.dtype = DType::Float32;
  for (const char* type : {"Cast", "Mul"}) {
    const auto next = std::ranges::find_if(
        graph.nodes, [&](const NodeProto& node) { return contains(node.inputs, layer.result); });
    if (wiring.readers(layer.result) != 1 || next == graph.nodes.end() || !next->is(type) ||
        next->outputs.empty())
      return false;
    layer.result = next->outputs[0];
  }
  return true;
}

/// Adds a layer for each float weight of a matmul inside a subgraph, or of a fused Attention node.
void find_inner_layers(const GraphProto& graph, const Weights& weights,
                       std::vector<Layer>& layers) {
  std::map<std::string, std::string> sources;  // For a transposed or adapted weight.
  std::map<std::string, int> counts;           // Branches may use one name for different tensors.
  for (const Candidate& each : list_constants(graph))
    counts[each.name] += each.is_initializer ? 1 : 2;
  std::set<std::string> taken;
  for (const Layer& layer : layers) taken.insert(layer.names[0]);
  each_node(graph, [&](const NodeProto& node) {
    const bool is_inner = &node < graph.nodes.data() || &node > &graph.nodes.back();
    if (node.inputs.empty() || node.outputs.empty()) return;
    if (node.is("Transpose") || node.is("Identity")) sources[node.outputs[0]] = node.inputs[0];
    if (node.inputs.size() < 2 || !(node.full_type() == "com.microsoft.Attention" ||
                                    (is_inner && (node.is("MatMul") || node.is("Gemm")))))
      return;
    std::string name =
        sources.contains(node.inputs[1]) ? sources.at(node.inputs[1]) : node.inputs[1];
    name = name.substr(0, name.find(".lora_sum"));
    const Weight* weight = weights.find(name);
    if (weight == nullptr || weight->kind != Weight::Parameter || weight->storage().rank() != 2 ||
        is_compact(weight->proto->dtype) || counts[name] != 1 || !taken.insert(name).second)
      return;
    Layer layer{names_as_read(node, 1),
                node,
                "",
                name,
                {weight->proto->dtype, weight->storage().shape()},
                1,
                weight->is_table,
                true};
    layer.names.insert(layer.names.begin(), name);
    layers.push_back(std::move(layer));
  });
}

}  // namespace

std::vector<Layer> find_layers(const ModelProto& model, const Weights& weights,
                               const ir::Evaluator& evaluator) {
  const Wiring wiring(model.graph);
  Constants constants(model, weights, evaluator);
  std::vector<Layer> layers;
  for (const NodeProto& node : model.graph.nodes) {
    const bool is_bnb4 = node.full_type() == "com.microsoft.MatMulBnb4";
    const bool is_packed =
        (is_bnb4 || node.full_type() == "com.microsoft.MatMulNBits") && node.inputs.size() > 2;
    if (!(is_packed || node.is("MatMul") || node.is("Gemm") || node.is("Conv") ||
          node.is("MatMulInteger") || node.is("ConvInteger")) ||
        node.inputs.size() < 2 || node.outputs.empty() || wiring.is_constant(node.inputs[0]) ||
        !wiring.is_constant(node.inputs[1]))
      continue;
    if (const Weight* weight = weights.find(node.inputs[1]);
        weight != nullptr && weight->kind == Weight::Adapter)
      continue;
    Layer layer{wiring.ancestry(node.inputs[1]),
                node,
                node.inputs[0],
                node.outputs[0],
                constants[node.inputs[1]].type(),
                integer_of(node, "group", 1)};
    layer.is_shared = std::ranges::any_of(
        layer.names, [&](const std::string& name) { return wiring.readers(name) > 1; });
    std::ranges::reverse(layer.names);
    for (std::string& name : names_as_read(node, 1)) layer.names.push_back(std::move(name));
    Shape& shape = layer.weight.shape;
    if (is_packed)
      layer.weight = {constants[node.inputs[2]].dtype(),
                      {integer_of(node, "K"), integer_of(node, "N")}};
    if (node.op_type.ends_with("Integer") && !find_float_ends(model.graph, wiring, layer)) continue;
    if (!is_float(layer.weight.dtype) || is_compact(layer.weight.dtype) ||
        (layer.convolves() ? shape.size() < 3 : shape.size() != 2))
      continue;
    within(node.label(), [&] { check_shape(shape); });
    if (layer.groups < 1 || shape[0] % layer.groups != 0) continue;
    // MatMulBnb4 stores [N, K], so [K, N] is the shape with transB, which is its default.
    if (is_bnb4 ? integer_of(node, "transB", 1) == 0 : integer_of(node, "transB") != 0)
      std::swap(shape[0], shape[1]);
    layers.push_back(std::move(layer));
  }
  find_inner_layers(model.graph, weights, layers);
  return layers;
}

}  // namespace onnxgrad::onnx
