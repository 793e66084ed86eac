// PyTorch's older exporter leaves an Identity for each copy. Its newer one lets the readers share
// the tensor, but notes which module each came from.
#include "onnx/merged.hpp"

#include <algorithm>
#include <set>

#include "core/fail.hpp"
#include "onnx/constant_kinds.hpp"
#include "onnx/making.hpp"
#include "onnx/modules.hpp"

namespace onnxgrad::onnx {
namespace {

using Initializers = std::map<std::string, std::shared_ptr<TensorProto>>;

void add_copy(GraphProto& graph, Initializers& uniform, const TensorProto& source,
              const std::string& name) {
  auto copy = std::make_shared<TensorProto>(source);
  copy->name = name;
  copy->tensor = copy->tensor.clone();
  graph.initializers.push_back(uniform[name] = copy);
}

void part_identities(GraphProto& graph, Initializers& uniform) {
  std::erase_if(graph.nodes, [&](const NodeProto& node) {
    if (!node.is("Identity") || node.inputs.size() != 1 || node.outputs.size() != 1 ||
        !uniform.contains(node.inputs[0]) ||
        std::ranges::count(graph.outputs, node.outputs[0], &ValueInfo::name) != 0) {
      return false;
    }
    add_copy(graph, uniform, *uniform.at(node.inputs[0]), node.outputs[0]);
    return true;
  });
}

/// What PyTorch most likely calls it.
std::string name_in(const std::string& module, const NodeProto& node, size_t input,
                    const TensorProto& tensor) {
  if (is_made_up(tensor.name) || module.empty()) return tensor.name;
  if (node.is("BatchNormalization") && input > 2)
    return module + (input == 3 ? ".running_mean" : ".running_var");
  return module + (tensor.tensor.view({}, {}).item() == 0 ? ".bias" : ".weight");
}

void part_shared(GraphProto& graph, Initializers& uniform) {
  std::set<std::string> taken;
  for (const auto& tensor : graph.initializers) taken.insert(tensor->name);
  for (const ValueInfo& input : graph.inputs) taken.insert(input.name);
  each_node(graph,
            [&](const NodeProto& node) { taken.insert(node.outputs.begin(), node.outputs.end()); });
  // For each tensor, its name in each place: a module, and which of a norm's inputs.
  std::map<std::string, std::map<std::pair<std::string, size_t>, std::string>> names;
  std::multimap<std::string, std::string> copies;
  for (NodeProto& node : graph.nodes) {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const auto found = uniform.find(node.inputs[i]);
      const std::optional<std::string> module =
          found != uniform.end() ? module_of(node) : std::nullopt;
      if (!module || std::ranges::count(graph.inputs, node.inputs[i], &ValueInfo::name) != 0)
        continue;
      auto& places = names[node.inputs[i]];
      std::string& name = places[{*module, node.is("BatchNormalization") ? i : 0}];
      if (name.empty() && places.size() == 1) name = node.inputs[i];
      if (name.empty()) {
        const std::string wanted = name = name_in(*module, node, i, *found->second);
        for (int count = 1; !taken.insert(name).second; ++count)
          name = fmt::format("{}_{}", wanted, count);
        add_copy(graph, uniform, *found->second, name);
        copies.emplace(node.inputs[i], name);
      }
      node.inputs[i] = name;
    }
  }
  if (!copies.empty()) copy_declarations(graph, copies);  // With what the exporter noted on them.
}

}  // namespace

void part_merged_tensors(GraphProto& graph) {
  Initializers uniform;
  for (const auto& each : graph.initializers) {
    const Tensor& tensor = each->tensor;
    if (is_float(each->dtype) && tensor.rank() > 0 && tensor.size() > 0 && is_uniform(tensor))
      uniform[each->name] = each;
  }
  part_identities(graph, uniform);
  part_shared(graph, uniform);
}

}  // namespace onnxgrad::onnx
