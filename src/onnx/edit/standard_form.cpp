// One pass expands the nodes and finds the opset that the expansions need. A second converts every
// node to that opset.
#include "onnx/edit/standard_form.hpp"

#include <set>

#include "core/fail.hpp"
#include "core/shape.hpp"
#include "onnx/edit/opsets.hpp"
#include "onnx/io/proto_builders.hpp"
#include "onnx/lower/ops/graphcore.hpp"
#include "onnx/lower/registry.hpp"

namespace onnxgrad::onnx {
namespace {

class Standardizer : public NodeWriter {
 public:
  /// Calls `visit` for each node, those of subgraphs first. The nodes that `visit` adds to this
  /// writer replace the visited one.
  void rewrite(GraphProto& graph, const std::function<void(NodeProto)>& visit) {
    for (const ValueInfo& input : graph.inputs) types[input.name] = input.dtype;
    for (const auto& tensor : graph.initializers) types[tensor->name] = tensor->dtype;
    std::vector<NodeProto> outer = std::exchange(nodes, {});
    for (NodeProto& node : graph.nodes) {
      within(node.label(), [&] {
        for (Attribute& attribute : node.attributes) {
          if (!attribute.graph) continue;
          attribute.graph = std::make_shared<GraphProto>(*attribute.graph);
          rewrite(*attribute.graph, visit);
        }
        visit(std::move(node));
      });
    }
    graph.nodes = std::exchange(nodes, std::move(outer));
  }

  /// Expands a node's definition recursively. `depth` is the nesting level, 0 for the file's own
  /// nodes.
  void spell_out(NodeProto node, int depth = 0) {
    if (depth > kDeepestDefinition) fail("its definition calls itself without end");
    const Definition definition = definition_of(node);
    const size_t first = nodes.size();
    if (definition && add_definition(node, definition)) {
      changed = true;
      std::vector<NodeProto> made(nodes.begin() + static_cast<ptrdiff_t>(first), nodes.end());
      nodes.resize(first);
      for (NodeProto& each : made) {
        each.opset = opsets.contains(each.domain) ? opsets.at(each.domain) : kAnyVersion;
        spell_out(std::move(each), depth + 1);
      }
      return;
    }
    add(std::move(node));
    if (depth > 0 && nodes.back().is_standard())
      needed = std::max(needed, opset_needed(nodes.back(), *this));
  }

  bool changed = false;
  int64_t needed = 1;

 private:
  Definition definition_of(const NodeProto& node) const {
    const DType first = type_of(node.inputs, 0);
    if (node.is_standard() && is_float8(first)) {
      if (contains(std::array{"Conv", "ConvTranspose", "MatMul"}, node.op_type))
        return scaled_fp8_form(node.op_type);
      // Few data-movement operators accept FP8 in opset 19. All accept float16, which holds every
      // FP8 value exactly.
      if (contains(std::array{"Concat", "Expand", "Flatten", "Gather", "Pad", "Reshape", "Slice",
                              "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"},
                   node.op_type)) {
        return in_float16_form(node.op_type, node.outputs.size());
      }
    }
    const std::shared_ptr<const Operator> entry = registry().find(node);
    return entry ? entry->definition : nullptr;
  }

  /// Returns false if the definition depends on shapes, so that the node must stay.
  bool add_definition(const NodeProto& node, const Definition& definition) {
    const size_t first = nodes.size();
    std::vector<std::string> results;
    try {
      results = names_of(definition(symbols(node.inputs), attributes_of(node)));
    } catch (const Error&) {
      if (!std::exchange(was_asked_for_shape, false)) throw;
      nodes.resize(first);
      return false;
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i].empty()) continue;
      if (i >= results.size() || results[i].empty()) fail("output {} is not supported", i);
      add(make_node("Identity", {results[i]}, {node.outputs[i]}));
    }
    return true;
  }
};

std::set<std::string> domains_of(const GraphProto& graph) {
  std::set<std::string> domains;
  each_node(graph,
            [&](const NodeProto& node) { domains.insert(node.is_standard() ? "" : node.domain); });
  return domains;
}

}  // namespace

ModelProto standard_form(ModelProto model) {
  const auto writer = std::make_shared<Standardizer>();
  Opsets& opsets = writer->opsets = model.opsets;
  const int64_t from = opsets.emplace("", kDefaultOpset).first->second;
  std::set<std::string> domains = domains_of(model.graph);
  domains.insert(kGraphcore);
  // New names must differ from those of later nodes too.
  each_node(model.graph, [&](const NodeProto& node) {
    for (const auto* names : {&node.inputs, &node.outputs}) {
      for (const std::string& name : *names) writer->types.emplace(name, DType::Undefined);
    }
  });
  writer->rewrite(model.graph, [&](NodeProto node) { writer->spell_out(std::move(node)); });
  if (!writer->changed && !opsets.contains(kGraphcore)) return model;

  const int64_t to = std::max(from, writer->needed);
  writer->rewrite(model.graph,
                  [&](NodeProto node) { add_converted(std::move(node), from, to, *writer); });
  const std::set<std::string> remaining = domains_of(model.graph);
  std::erase_if(opsets, [&](const auto& entry) {
    return domains.contains(entry.first) && !remaining.contains(entry.first);
  });
  for (const std::string& domain : remaining) opsets.emplace(domain, 1);
  opsets[""] = to;
  set_opsets(model, opsets);
  return model;
}

}  // namespace onnxgrad::onnx
