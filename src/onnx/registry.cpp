// Finding operators, and listing those that are missing.
#include "onnx/registry.hpp"

#include "core/fail.hpp"

namespace onnxgrad::onnx {

const Operator* Registry::find(const NodeProto& node) const {
  const auto found = operators_.find(node.op_type);
  return found == operators_.end() || !node.is_standard() ? nullptr : &found->second;
}

std::vector<std::string> Registry::names() const {
  std::vector<std::string> all;
  for (const auto& entry : operators_) all.push_back(entry.first);
  return all;
}

const Registry& registry() {
  static const Registry all = [] {
    Registry filled;
    for (const auto add : {add_activations, add_arithmetic, add_control_flow, add_convolutions,
                           add_generators, add_indexing, add_losses, add_normalizations, add_pools,
                           add_recurrent, add_reductions, add_shapes}) {
      add(filled);
    }
    return filled;
  }();
  return all;
}

std::vector<std::string> unsupported_operators(const GraphProto& graph) {
  std::map<std::string, std::vector<std::string>> users;
  each_node(graph, [&](const NodeProto& node) {
    if (registry().find(node) != nullptr) return;
    const bool named = !node.name.empty() || node.outputs.empty();
    users[node.is_standard() ? node.op_type : node.domain + "." + node.op_type].push_back(
        named ? node.name : node.outputs[0]);
  });
  std::vector<std::string> lines;
  for (const auto& [name, nodes] : users) {
    lines.push_back(fmt::format("{} (at {})", name, quoted_list(nodes)));
  }
  return lines;
}

}  // namespace onnxgrad::onnx
