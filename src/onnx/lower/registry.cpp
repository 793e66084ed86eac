// Finding operators, and listing those that are missing.
#include "onnx/lower/registry.hpp"

#include "core/fail.hpp"

namespace onnxgrad::onnx {

void Registry::add_custom(const std::string& name, int64_t version, Operator entry) {
  const std::lock_guard lock(mutex_);
  auto& versions = operators_[name];
  if (!versions.empty() && versions.begin()->second->is_built_in)
    fail("{} is built in, and cannot be replaced", name);
  versions[version] = std::make_shared<Operator>(std::move(entry));
  ++revision_;
}

std::shared_ptr<const Operator> Registry::find(const NodeProto& node) const {
  const std::lock_guard lock(mutex_);
  const auto found = operators_.find(node.full_type());
  if (found == operators_.end()) return nullptr;
  // If the file imports no opset for the domain, take the newest version. Lowering reports the
  // error.
  const auto newer = found->second.upper_bound(node.opset > 0 ? node.opset : kAnyVersion);
  return newer == found->second.begin() ? nullptr : std::prev(newer)->second;
}

std::map<std::string, bool> Registry::list() const {
  const std::lock_guard lock(mutex_);
  std::map<std::string, bool> all;
  for (const auto& [name, versions] : operators_) {
    all[name] = versions.rbegin()->second->roles.find_first_not_of('s') != std::string::npos;
  }
  return all;
}

Registry& registry() {
  // Never destroyed, since it may hold callbacks into a Python interpreter that has shut down.
  static Registry* const all = [] {
    auto* filled = new Registry;
    for (const auto add : {add_activations,
                           add_arithmetic,
                           add_attention,
                           add_bits,
                           add_casts,
                           add_contrib,
                           add_control_flow,
                           add_convolutions,
                           add_detection,
                           add_einsum,
                           add_generators,
                           add_graphcore,
                           add_group_query_attention,
                           add_indexing,
                           add_linear_attention,
                           add_losses,
                           add_machine_learning,
                           add_normalizations,
                           add_pools,
                           add_quantization,
                           add_recurrent,
                           add_reductions,
                           add_resize,
                           add_sampling,
                           add_sequences,
                           add_shapes,
                           add_signals,
                           add_sorting,
                           add_training}) {
      add(*filled);
    }
    for (const char* name :
         {"BitCast", "Cast",          "CastLike", "Compress", "Scan",   "Where",     "Concat",
          "Conv",    "ConvTranspose", "Expand",   "Flatten",  "Gather", "Identity",  "IsInf",
          "IsNaN",   "Loop",          "MatMul",   "OneHot",   "Pad",    "Reshape",   "Shape",
          "Size",    "Slice",         "Split",    "Squeeze",  "Tile",   "Transpose", "Unsqueeze"}) {
      filled->built_in(name).takes_compact = true;
    }
    for (const char* name : {"Identity", "Loop"}) filled->built_in(name).takes_lists = true;
    return filled;
  }();
  return *all;
}

std::vector<std::string> unsupported_operators(const GraphProto& graph) {
  std::map<std::string, std::vector<std::string>> users;
  each_node(graph, [&](const NodeProto& node) {
    if (registry().find(node) != nullptr) return;
    const bool named = !node.name.empty() || node.outputs.empty();
    users[node.is_standard() || node.opset < 1
              ? node.full_type()
              : fmt::format("{} of version {}", node.full_type(), node.opset)]
        .push_back(named ? node.name : node.outputs[0]);
  });
  std::vector<std::string> lines;
  for (const auto& [name, nodes] : users) {
    lines.push_back(fmt::format("{} (at {})", name, quoted_list(nodes)));
  }
  return lines;
}

}  // namespace onnxgrad::onnx
