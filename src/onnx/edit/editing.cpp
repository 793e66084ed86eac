// Shapes and constant values are found by lowering the model into a scratch graph.
#include "onnx/edit/editing.hpp"

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "core/random.hpp"
#include "graph/builders.hpp"
#include "onnx/io/fields.hpp"

namespace onnxgrad::onnx {

Wiring::Wiring(const GraphProto& graph) {
  for (const auto& tensor : graph.initializers) constants_.insert(tensor->name);
  names_ = constants_;
  for (const ValueInfo& input : graph.inputs) names_.insert(input.name);
  for (const ValueInfo& output : graph.outputs) ++readers_[output.name];
  each_node(graph, [&](const NodeProto& node) {
    names_.insert(node.outputs.begin(), node.outputs.end());
  });
  for (const NodeProto& node : graph.nodes) {
    bool is_fixed = node.is("Constant") || !node.inputs.empty();
    for (const std::string_view name : names_read(node)) {
      ++readers_[std::string(name)];
      is_fixed = is_fixed && constants_.contains(name);
    }
    for (const std::string& name : node.outputs) {
      if (name.empty()) continue;
      makers_[name] = &node;
      if (is_fixed) constants_.insert(name);
    }
  }
}

const NodeProto* Wiring::maker(const std::string& name) const {
  const auto found = makers_.find(name);
  return found == makers_.end() ? nullptr : found->second;
}

int Wiring::readers(const std::string& name) const {
  const auto found = readers_.find(name);
  return found == readers_.end() ? 0 : found->second;
}

std::vector<std::string> Wiring::ancestry(const std::string& name) const {
  std::vector<std::string> names{name};
  for (const NodeProto* node = maker(name); node != nullptr && !node->inputs.empty();
       node = maker(names.back()))
    names.push_back(node->inputs[0]);
  return names;
}

std::string Wiring::new_name(const std::string& wanted) {
  std::string name = wanted;
  for (int number = 2; !names_.insert(name).second; ++number)
    name = fmt::format("{}_{}", wanted, number);
  return name;
}

Constants::Constants(const ModelProto& model, const Weights& weights,
                     const ir::Evaluator& evaluator)
    : graph_(evaluator),
      lowering_(model, weights, graph_,
                {Mode::Inference, ir::scalar(graph_, DType::Int64, 0), nullptr}) {}

ir::Value Constants::operator[](const std::string& name) {
  lowering_.lower({}, {}, {name});
  return lowering_.value(name);
}

std::set<std::string> names_in_use(const GraphProto& graph) {
  Names names;
  for (const ValueInfo& output : graph.outputs) names.insert(output.name);
  nodes_needed(graph, names);
  std::set<std::string> copies;
  for (const std::string_view name : names) copies.emplace(name);
  return copies;
}

std::vector<std::string> drop_unused(GraphProto& graph, std::set<std::string> candidates,
                                     const std::set<std::string>& reshaped) {
  std::set<std::string>& gone = candidates;
  for (const std::string& name : names_in_use(graph)) gone.erase(name);
  // Nodes that were already dead before the edit are kept, with everything that they read.
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (std::ranges::all_of(node->outputs,
                            [&](const std::string& name) { return gone.contains(name); }))
      continue;
    for (const std::string_view name : names_read(*node)) gone.erase(std::string(name));
    for (const std::string& name : node->outputs) gone.erase(name);
  }
  std::erase_if(graph.nodes, [&](const NodeProto& node) {
    return !node.outputs.empty() && gone.contains(node.outputs[0]);
  });
  std::erase_if(graph.initializers,
                [&](const auto& tensor) { return gone.contains(tensor->name); });
  rename_declarations(graph, [&](const std::string& name) {
    const bool is_stale =
        reshaped.contains(name) && std::ranges::count(graph.outputs, name, &ValueInfo::name) == 0;
    return is_stale || gone.contains(name) ? "" : name;
  });
  std::erase_if(graph.inputs, [](const ValueInfo& input) { return input.name.empty(); });
  return {gone.begin(), gone.end()};
}

std::map<std::string, Shape> output_shapes(const ModelProto& model, const Weights& weights,
                                           const ir::Evaluator& evaluator, int64_t length) {
  ir::Graph graph(evaluator);
  NamedValues inputs;
  std::vector<Tensor> samples;
  for (const ValueInfo& input : model.graph.inputs) {
    if (std::ranges::count(model.graph.initializers, input.name, &TensorProto::name) != 0) continue;
    if (!input.shape || input.dtype == DType::Undefined) fail("an input is not declared");
    Shape shape;
    for (const Dimension& size : input.shape.value_or(std::vector<Dimension>()))
      shape.push_back(std::holds_alternative<int64_t>(size) ? std::get<int64_t>(size)
                      : shape.empty()                       ? 1
                                                            : length);
    inputs.emplace_back(input.name,
                        graph.input(samples.emplace_back(Tensor::zeros(input.dtype, shape))));
  }
  std::vector<std::string> names;
  for (const ValueInfo& output : model.graph.outputs) names.push_back(output.name);
  Lowering lowering(model, weights, graph,
                    {Mode::Inference, ir::scalar(graph, DType::Int64, 0), nullptr});
  lowering.lower(inputs, samples, names);
  std::map<std::string, Shape> shapes;
  for (const std::string& name : names) shapes[name] = lowering.value(name).shape();
  return shapes;
}

Shape example_shape(const ModelProto& model, const Weights& weights, const std::string& output,
                    const ir::Evaluator& evaluator) {
  for (const int64_t length : kExampleLengths) {
    try {
      return output_shapes(model, weights, evaluator, length)[output];
    } catch (const Error&) {
      continue;
    }
  }
  return {};
}

std::string append_node(ModelProto& model, std::string_view type, std::vector<std::string> inputs,
                        const std::string& output, const NodeAttributes& attributes) {
  if (!model.opsets.contains("")) {
    Opsets opsets = model.opsets;
    opsets[""] = kDefaultOpset;
    set_opsets(model, opsets);
  }
  NodeProto& node =
      model.graph.nodes.emplace_back(make_node(type, std::move(inputs), {output}, attributes));
  node.opset = model.opsets.at("");
  set_text(node.rest, field::Node::Name, node.name = output);
  return output;
}

Tensor random_weight(const ir::Type& type, int64_t fan_in, uint64_t key) {
  check_shape(type.shape);
  const Tensor values(DType::Float32, type.shape);
  const double bound = 1 / std::sqrt(std::max<int64_t>(fan_in, 1));
  for (int64_t i = 0, size = values.size(); i < size; ++i)
    values.data<float>()[i] =
        static_cast<float>(bound * (static_cast<double>(random_bits(key, i) >> 11) * 0x1p-52 - 1));
  return values.astype(type.dtype);
}

int64_t integer_of(const NodeProto& node, std::string_view attribute, int64_t fallback) {
  const Attribute* found = node.find(attribute);
  return found != nullptr && !found->integers.empty() ? found->integers[0] : fallback;
}

}  // namespace onnxgrad::onnx
