// There are three cases. PyTorch's TorchScript exporter leaves an Identity node for each duplicate.
// Its dynamo exporter lets the readers share the tensor, but records each node's module. A
// simplifier leaves no trace, so there the graph must show which readers are different layers.
#include "onnx/parameters/undo_deduplication.hpp"

#include <algorithm>
#include <set>

#include "core/fail.hpp"
#include "core/random.hpp"
#include "core/shape.hpp"
#include "onnx/edit/editing.hpp"
#include "onnx/io/proto_builders.hpp"
#include "onnx/parameters/constant_kinds.hpp"
#include "onnx/parameters/pytorch_metadata.hpp"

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

/// Replaces each Identity of a uniform initializer by a copy of that initializer.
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

/// The likely PyTorch name of `module`'s own copy of `tensor`, such as "MODULE.bias".
std::string name_in(const std::string& module, const NodeProto& node, size_t input,
                    const TensorProto& tensor) {
  if (is_made_up(tensor.name) || module.empty()) return tensor.name;
  if (node.is("BatchNormalization") && input > 2)
    return module + (input == 3 ? ".running_mean" : ".running_var");
  return module + (tensor.tensor.view({}, {}).item() == 0 ? ".bias" : ".weight");
}

/// Gives each PyTorch module that reads a uniform initializer its own copy.
void part_shared(GraphProto& graph, Initializers& uniform) {
  std::set<std::string> taken;
  for (const auto& tensor : graph.initializers) taken.insert(tensor->name);
  for (const ValueInfo& input : graph.inputs) taken.insert(input.name);
  each_node(graph,
            [&](const NodeProto& node) { taken.insert(node.outputs.begin(), node.outputs.end()); });
  // Maps each tensor, and then (module, BatchNormalization input index or 0), to the copy's name.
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
  if (!copies.empty()) copy_declarations(graph, copies);  // The copies inherit the metadata.
}

/// Whether a uniform tensor at this input looks like the node's own bias, scale or running
/// statistic, and not like a literal.
bool is_own_state(const NodeProto& node, size_t input, const Tensor& tensor) {
  const double value = tensor.view({}, {}).item();
  if (node.is("Add") || node.is("Mul"))
    return tensor.size() > 1 && contains(tensor.shape(), tensor.size()) &&
           value == (node.is("Mul") ? 1 : 0);
  const std::shared_ptr<const Operator> entry = registry().find(node);
  const Role role = entry ? entry->role(input) : Role::Data;
  return role == Role::Affine || role == Role::Statistic || (input > 0 && node.is("PRelu")) ||
         (input > 1 && role == Role::Weight) || (input == 2 && node.is("Gemm"));
}

/// For each node, a hash of the nearest weight before it and of the operators since. Nodes with
/// equal hashes are one layer that is applied twice, as in an unrolled loop or a Siamese network.
std::vector<uint64_t> layer_keys(const GraphProto& graph, const Initializers& uniform) {
  const Wiring wiring(graph);
  const auto hash = std::hash<std::string>();
  std::map<std::string, size_t> makers;
  std::vector<uint64_t> keys;
  for (const NodeProto& node : graph.nodes) {
    std::optional<size_t> latest;
    std::string weight;
    const std::shared_ptr<const Operator> entry = registry().find(node);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const std::string& name = node.inputs[i];
      if (!wiring.is_constant(name)) {
        if (makers.contains(name)) latest = std::max(latest.value_or(0), makers.at(name));
      } else if (i < 2 && entry && entry->role(i) == Role::Weight && !uniform.contains(name)) {
        weight = wiring.ancestry(name).back();
      }
    }
    const uint64_t before = !weight.empty() ? hash(weight) : latest ? keys[*latest] : 0;
    for (const std::string& name : node.outputs) makers[name] = keys.size();
    keys.push_back(random_bits(before, hash(node.op_type)));
  }
  return keys;
}

/// Gives each distinct layer (see layer_keys) its own copy, where nodes have no module metadata.
std::map<std::string, std::string> part_by_layer(GraphProto& graph, Initializers& uniform) {
  struct Place {
    size_t node, input;
  };
  std::map<std::string, std::vector<Place>> places;
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const NodeProto& node = graph.nodes[index];
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const auto found = uniform.find(node.inputs[i]);
      if (found != uniform.end() && is_own_state(node, i, found->second->tensor) &&
          !module_of(node))
        places[found->first].push_back({index, i});
    }
  }
  std::erase_if(places, [](const auto& entry) { return entry.second.size() < 2; });
  std::map<std::string, std::string> sources;
  if (places.empty()) return sources;
  const std::vector<uint64_t> keys = layer_keys(graph, uniform);
  Wiring wiring(graph);
  for (auto& [source, readers] : places) {
    // A running statistic goes first and so keeps the original name, because a checkpoint of the
    // deduplicated tensor holds that statistic.
    std::stable_partition(readers.begin(), readers.end(), [&](const Place& place) {
      return graph.nodes[place.node].is("BatchNormalization") && place.input > 2;
    });
    std::map<std::pair<uint64_t, size_t>, std::string> names;
    for (const auto [node, input] : readers) {
      std::string& name = names[{keys[node], input}];
      if (name.empty() && names.size() == 1) name = source;
      if (name.empty()) {
        add_copy(graph, uniform, *uniform.at(source), name = wiring.new_name(source));
        sources[name] = source;
      }
      graph.nodes[node].inputs[input] = name;
    }
  }
  return sources;
}

}  // namespace

std::map<std::string, std::string> undo_deduplication(GraphProto& graph) {
  Initializers uniform;
  for (const auto& each : graph.initializers) {
    const Tensor& tensor = each->tensor;
    if (is_float(each->dtype) && tensor.rank() > 0 && tensor.size() > 0 && is_uniform(tensor))
      uniform[each->name] = each;
  }
  part_identities(graph, uniform);
  part_shared(graph, uniform);
  return part_by_layer(graph, uniform);
}

}  // namespace onnxgrad::onnx
