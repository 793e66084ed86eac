// The nodes are found again by the names of their constants.
#include "onnx/edit/scaling.hpp"

#include "core/fail.hpp"
#include "core/shape.hpp"
#include "onnx/edit/columns.hpp"
#include "onnx/edit/editing.hpp"
#include "onnx/parameters/parameter_rules.hpp"

namespace onnxgrad::onnx {
namespace {

constexpr std::string_view kScalingPrefix = "onnxgrad.standard_";

std::string scaling_name(Scaling::Side side, const char* part) {
  return fmt::format("{}{}.{}", kScalingPrefix, side == Scaling::Input ? "input" : "output", part);
}

const NodeProto* reader_of(const GraphProto& graph, const std::string& constant) {
  const auto found = std::ranges::find_if(graph.nodes, [&](const NodeProto& node) {
    return node.inputs.size() == 2 && node.outputs.size() == 1 && node.inputs[1] == constant;
  });
  return found == graph.nodes.end() ? nullptr : &*found;
}

}  // namespace

FirstLayers layers_reading(const GraphProto& graph, const std::string& input) {
  constexpr std::array kProducts{"Gemm", "LinearClassifier", "LinearRegressor", "MatMul"};
  constexpr std::array kOtherLayers{"Conv", "GRU", "LSTM", "LayerNormalization", "RNN"};
  constexpr std::array kMoves{"Concat", "Gather",  "Reshape",   "Slice",
                              "Split",  "Squeeze", "Transpose", "Unsqueeze"};
  const Wiring wiring(graph);
  const std::string filled = after_filling(graph, input);
  Names same{filled};
  FirstLayers layers;
  bool is_transposed = false;
  for (const NodeProto& node : graph.nodes) {
    if (node.is("Shape") ||
        std::ranges::none_of(names_read(node), [&](auto name) { return same.contains(name); }))
      continue;
    const bool is_first = !node.inputs.empty() && same.contains(node.inputs[0]);
    const bool keeps_columns =
        node.is("Identity") || node.is("Flatten") || is_scaling_node(node) ||
        (node.is("Cast") && is_float(static_cast<DType>(integer_of(node, "to"))));
    const bool is_matmul_or_conv = is_first && contains(kProducts, node.op_type);
    const bool is_residual = node.is("Add") && std::ranges::none_of(node.inputs, [&](auto& name) {
                               return wiring.is_constant(name);
                             });
    if (keeps_columns || (node.is_standard() && contains(kMoves, node.op_type))) {
      same.insert(node.outputs.begin(), node.outputs.end());
    } else if (is_matmul_or_conv || is_residual ||
               (is_first && contains(kOtherLayers, node.op_type))) {
      layers.nodes.push_back(&node);
    } else {
      return {};
    }
    layers.are_direct = layers.are_direct && (keeps_columns || is_matmul_or_conv);
    is_transposed = is_transposed || node.is("Transpose");
    layers.has_channels_first = layers.has_channels_first || (node.is("Conv") && !is_transposed);
  }
  return layers;
}

void remove_scaling(ModelProto& model, Weights& weights, Scaling::Side side) {
  GraphProto& graph = model.graph;
  for (const char* part : {"mean", "deviation"}) {
    const std::string name = scaling_name(side, part);
    if (const NodeProto* found = reader_of(graph, name)) {
      std::string outer = found->inputs[0], inner = found->outputs[0];
      if (side == Scaling::Output) std::swap(outer, inner);
      graph.nodes.erase(graph.nodes.begin() + (found - graph.nodes.data()));
      for (NodeProto& node : graph.nodes) {
        std::ranges::replace(node.inputs, inner, outer);
        std::ranges::replace(node.outputs, inner, outer);
      }
    }
    std::erase_if(graph.initializers, [&](const auto& tensor) { return tensor->name == name; });
    weights.erase(name);
  }
}

void set_scaling(ModelProto& model, Weights& weights, const Scaling& scaling) {
  GraphProto& graph = model.graph;
  const bool is_input = scaling.side == Scaling::Input;
  const std::vector<ValueInfo>& declared = is_input ? graph.inputs : graph.outputs;
  const auto info = std::ranges::find(declared, scaling.tensor, &ValueInfo::name);
  if (info == declared.end() || !is_float(info->dtype))
    fail("there is no float tensor \"{}\" to standardise", scaling.tensor);
  const std::string mean = scaling_name(scaling.side, "mean"),
                    deviation = scaling_name(scaling.side, "deviation"),
                    half_way = scaling_name(scaling.side, "centered"),
                    standard = scaling_name(scaling.side, "values");
  if (scaling.later_axes < 0 || scaling.later_axes > 1) fail("no such axis can be standardised");
  remove_scaling(model, weights, scaling.side);
  for (const auto& [name, values] :
       {std::pair(mean, scaling.mean), {deviation, scaling.deviation}}) {
    Shape shape(scaling.later_axes + 1, 1);
    shape[0] = std::ssize(values);
    graph.initializers.push_back(
        make_tensor(name, Tensor::from(shape, values).astype(info->dtype)));
  }
  const std::string raw = after_filling(graph, scaling.tensor);
  for (NodeProto& node : graph.nodes) {
    std::ranges::replace(node.inputs, raw, standard);
    if (!is_input) std::ranges::replace(node.outputs, raw, standard);
  }
  if (is_input) {
    append_node(model, "Div", {append_node(model, "Sub", {raw, mean}, half_way), deviation},
                standard);
  } else {
    append_node(model, "Add", {append_node(model, "Mul", {standard, deviation}, half_way), mean},
                scaling_name(scaling.side, "raw"));
    graph.nodes.back().outputs = {scaling.tensor};  // Another node may have that as its name.
  }
  sort_nodes(graph);
  // The weights mean nothing without these, so they join the model's state.
  for (const std::string& name : {mean, deviation}) {
    weights.insert(*std::ranges::find(graph.initializers, name, &TensorProto::name), Weight::Other,
                   *reader_of(graph, name));
    weights.mark_as_trained(*weights.find(name));
  }
  store_decision(model, kFixedKey, {mean, deviation});
  set_opsets(model, Opsets(model.opsets));
}

std::optional<Scaling> scaling_of(const GraphProto& graph, Scaling::Side side) {
  const auto constant = [&](const char* part) {
    const std::string name = scaling_name(side, part);
    const auto found = std::ranges::find(graph.initializers, name, &TensorProto::name);
    return found != graph.initializers.end() && is_float((*found)->dtype) &&
                   reader_of(graph, name) != nullptr
               ? (*found)->tensor
               : Tensor();
  };
  const Tensor mean = constant("mean"), deviation = constant("deviation");
  if (!mean.defined() || !deviation.defined()) return std::nullopt;
  const NodeProto* node = reader_of(graph, scaling_name(side, "mean"));
  return Scaling{side,
                 side == Scaling::Input ? before_filling(graph, node->inputs[0]) : node->outputs[0],
                 mean.to_vector<double>(), deviation.to_vector<double>(), mean.rank() > 1 ? 1 : 0};
}

std::string before_scaling(const GraphProto& graph, const std::string& output) {
  const std::optional<Scaling> scaling = scaling_of(graph, Scaling::Output);
  return scaling && scaling->tensor == output
             ? reader_of(graph, scaling_name(Scaling::Output, "deviation"))->inputs[0]
             : output;
}

bool is_scaling_node(const NodeProto& node) {
  return node.inputs.size() == 2 && node.inputs[1].starts_with(kScalingPrefix);
}

}  // namespace onnxgrad::onnx
