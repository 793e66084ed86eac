// The sort is Kahn's algorithm. It takes the earliest ready node first, so a sorted graph keeps its
// order.
#include "onnx/edit/structure.hpp"

#include <queue>
#include <unordered_map>

#include "core/fail.hpp"
#include "core/shape.hpp"
#include "onnx/edit/stochastic_depth.hpp"
#include "onnx/io/proto_builders.hpp"

namespace onnxgrad::onnx {
namespace {

void rewrite_for_inference(GraphProto& graph, int64_t opset) {
  Names read;
  const std::vector<NodeProto> original = std::exchange(graph.nodes, {});
  for (const ValueInfo& output : graph.outputs) read.insert(output.name);
  for (const NodeProto& node : original) {
    for (const std::string_view name : names_read(node)) read.insert(name);
  }
  for (NodeProto node : original) {
    for (Attribute& attribute : node.attributes) {
      if (!attribute.graph) continue;
      attribute.graph = std::make_shared<GraphProto>(*attribute.graph);
      rewrite_for_inference(*attribute.graph, opset);
    }
    const bool normalizes = node.is("BatchNormalization");
    if (normalizes || node.is("Dropout")) {
      std::erase_if(node.attributes, [](const Attribute& attribute) {
        return attribute.name == "is_test" ||
               (attribute.name == "training_mode" && attribute.integers != std::vector<int64_t>{0});
      });
      if (opset < 7) node.attributes.push_back(make_attribute("is_test", 1));
      if (!normalizes && node.inputs.size() > 2) node.inputs.resize(node.inputs[1].empty() ? 1 : 2);
    }
    // Readers of BatchNormalization's statistics outputs get the stored running statistics instead.
    for (size_t i = 1; normalizes && i < node.outputs.size() && node.inputs.size() == 5; ++i) {
      if (node.outputs[i].empty() || !read.contains(node.outputs[i])) continue;
      graph.nodes.push_back(make_node("Identity", {node.inputs[4 - i % 2]}, {node.outputs[i]}));
    }
    if (normalizes) node.outputs.resize(1);
    graph.nodes.push_back(std::move(node));
  }
}

}  // namespace

std::vector<std::string_view> names_read(const NodeProto& node) {
  std::vector<std::string_view> names(node.inputs.begin(), node.inputs.end());
  for (const Attribute& attribute : node.attributes) {
    if (!attribute.graph) continue;
    Names own;
    for (const ValueInfo& input : attribute.graph->inputs) own.insert(input.name);
    for (const auto& initializer : attribute.graph->initializers) own.insert(initializer->name);
    std::vector<std::string_view> inner;
    for (const ValueInfo& output : attribute.graph->outputs) inner.emplace_back(output.name);
    for (const NodeProto& each : attribute.graph->nodes) {
      own.insert(each.outputs.begin(), each.outputs.end());
      std::ranges::copy(names_read(each), std::back_inserter(inner));
    }
    std::ranges::copy_if(inner, std::back_inserter(names),
                         [&](std::string_view name) { return !own.contains(name); });
  }
  std::erase(names, "");
  return names;
}

std::vector<std::string> tensor_names(const GraphProto& graph) {
  std::vector<std::string> names;
  for (const auto* declared : {&graph.outputs, &graph.inputs}) {
    for (const ValueInfo& info : *declared) names.push_back(info.name);
  }
  for (const auto& tensor : graph.initializers) names.push_back(tensor->name);
  for (const NodeProto& node : graph.nodes)
    names.insert(names.end(), node.outputs.begin(), node.outputs.end());
  return names;
}

void sort_nodes(GraphProto& graph) {
  std::vector<NodeProto>& nodes = graph.nodes;
  std::unordered_map<std::string_view, size_t> makers;
  for (size_t index = 0; index < nodes.size(); ++index) {
    for (const Attribute& attribute : nodes[index].attributes) {
      if (attribute.graph) sort_nodes(*attribute.graph);
    }
    for (const std::string& name : nodes[index].outputs) {
      if (!name.empty() && !makers.emplace(name, index).second) {
        fail("{}: \"{}\" is also made by another node", nodes[index].label(), name);
      }
    }
  }
  std::vector<std::vector<size_t>> readers(nodes.size());
  std::vector<size_t> waiting(nodes.size());
  std::priority_queue<size_t, std::vector<size_t>, std::greater<>> ready;
  for (size_t index = 0; index < nodes.size(); ++index) {
    for (const std::string_view name : names_read(nodes[index])) {
      if (const auto maker = makers.find(name); maker != makers.end()) {
        readers[maker->second].push_back(index);
        ++waiting[index];
      }
    }
    if (waiting[index] == 0) ready.push(index);
  }
  std::vector<NodeProto> sorted;
  while (!ready.empty()) {
    const size_t index = ready.top();
    ready.pop();
    sorted.push_back(std::move(nodes[index]));
    for (const size_t reader : readers[index]) {
      if (--waiting[reader] == 0) ready.push(reader);
    }
  }
  for (size_t index = 0; index < nodes.size(); ++index) {
    if (waiting[index] != 0) fail("{}: it depends on a cycle in the graph", nodes[index].label());
  }
  nodes = std::move(sorted);
}

std::vector<const NodeProto*> nodes_needed(const GraphProto& graph, Names& names) {
  std::vector<const NodeProto*> needed;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const auto wanted = [&](const std::string& name) { return names.contains(name); };
    if (std::ranges::none_of(node->outputs, wanted)) continue;
    needed.push_back(&*node);
    for (const std::string_view name : names_read(*node)) names.insert(name);
  }
  std::ranges::reverse(needed);
  return needed;
}

std::optional<std::pair<std::string, size_t>> element_named(const GraphProto& graph,
                                                            const std::string& name) {
  if (!name.ends_with(']')) return std::nullopt;
  const std::string owner = name.substr(0, name.rfind('['));
  const size_t index =
      std::strtoull(name.c_str() + std::min(owner.size() + 1, name.size()), nullptr, 10);
  const auto owns = [&](const ValueInfo& info) { return info.is_sequence && info.name == owner; };
  const bool found =
      name == fmt::format("{}[{}]", owner, index) &&
      (std::ranges::any_of(graph.inputs, owns) || std::ranges::any_of(graph.outputs, owns));
  return found ? std::optional(std::pair(owner, index)) : std::nullopt;
}

ModelProto inference_form(const ModelProto& model) {
  ModelProto copy = model;
  remove_stochastic_depth(copy.graph);
  if (model.opsets.contains("")) rewrite_for_inference(copy.graph, model.opsets.at(""));
  return copy;
}

}  // namespace onnxgrad::onnx
