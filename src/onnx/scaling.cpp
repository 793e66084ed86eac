// The nodes are found again by the names of their constants.
#include "onnx/scaling.hpp"

#include "core/fail.hpp"
#include "core/shape.hpp"
#include "onnx/editing.hpp"
#include "onnx/parameter_rules.hpp"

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

std::vector<const NodeProto*> layers_reading(const GraphProto& graph, const std::string& input) {
  Names same{input};
  std::vector<const NodeProto*> layers;
  for (const NodeProto& node : graph.nodes) {
    if (std::ranges::none_of(names_read(node), [&](auto name) { return same.contains(name); }))
      continue;
    if (node.is("Cast") || node.is("Identity") || node.is("Flatten")) {
      same.insert(node.outputs.begin(), node.outputs.end());
    } else if (contains(std::array{"MatMul", "Gemm", "LinearClassifier", "LinearRegressor"},
                        node.op_type) &&
               same.contains(node.inputs[0])) {
      layers.push_back(&node);
    } else {
      return {};
    }
  }
  return layers;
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
  const bool is_new = reader_of(graph, mean) == nullptr;
  for (const auto& [name, values] :
       {std::pair(mean, scaling.mean), {deviation, scaling.deviation}}) {
    const Tensor numbers = Tensor::from({std::ssize(values)}, values).astype(info->dtype);
    const auto old = std::ranges::find(graph.initializers, name, &TensorProto::name);
    if (old == graph.initializers.end()) {
      graph.initializers.push_back(make_tensor(name, numbers));
    } else if ((*old)->tensor.shape() == numbers.shape()) {
      (*old)->tensor.copy_from(numbers);
    }
  }
  if (!is_new) return;
  for (NodeProto& node : graph.nodes) {
    std::ranges::replace(node.inputs, scaling.tensor, standard);
    std::ranges::replace(node.outputs, scaling.tensor, standard);
  }
  if (is_input) {
    append_node(model, "Div",
                {append_node(model, "Sub", {scaling.tensor, mean}, half_way), deviation}, standard);
  } else {
    append_node(model, "Add", {append_node(model, "Mul", {standard, deviation}, half_way), mean},
                scaling.tensor);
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
  const auto values = [&](const char* part) {
    const auto found =
        std::ranges::find(graph.initializers, scaling_name(side, part), &TensorProto::name);
    return found != graph.initializers.end() && is_float((*found)->dtype)
               ? (*found)->tensor.to_vector<double>()
               : std::vector<double>();
  };
  const NodeProto* node = reader_of(graph, scaling_name(side, "mean"));
  if (node == nullptr) return std::nullopt;
  return Scaling{side, side == Scaling::Input ? node->inputs[0] : node->outputs[0], values("mean"),
                 values("deviation")};
}

bool is_scaling_node(const NodeProto& node) {
  return node.inputs.size() == 2 && node.inputs[1].starts_with(kScalingPrefix);
}

}  // namespace onnxgrad::onnx
