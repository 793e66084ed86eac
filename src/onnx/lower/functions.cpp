// Each call gets a copy of the body, with names of its own and the caller's attributes.
#include "onnx/lower/functions.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "onnx/io/fields.hpp"
#include "onnx/io/proto_builders.hpp"
#include "onnx/lower/registry.hpp"

namespace onnxgrad::onnx {
namespace {

constexpr int64_t kMostNodes = 1000000;

class Call {
 public:
  Call(const NodeProto& caller, const FunctionProto& function, std::string prefix)
      : caller_(caller), function_(function), prefix_(std::move(prefix)) {
    if (caller.inputs.size() > function.inputs.size() ||
        caller.outputs.size() > function.outputs.size()) {
      fail("it has more inputs or outputs than its function");
    }
    for (size_t i = 0; i < function.inputs.size(); ++i)
      names_[function.inputs[i]] = i < caller.inputs.size() ? caller.inputs[i] : "";
    GraphProto copies;
    for (size_t i = 0; i < caller.outputs.size(); ++i) {
      if (!caller.outputs[i].empty() &&
          !names_.emplace(function.outputs[i], caller.outputs[i]).second) {
        copies.nodes.push_back(
            make_node("Identity", {names_[function.outputs[i]]}, {caller.outputs[i]}));
      }
    }
    body = function.body;
    specialize(body);
    body.nodes.insert(body.nodes.end(), copies.nodes.begin(), copies.nodes.end());
  }

  GraphProto body;

 private:
  std::string renamed(const std::string& name) const {
    const auto found = names_.find(name);
    return found != names_.end() ? found->second : name.empty() ? name : prefix_ + name;
  }

  /// Resolves a reference to a caller's attribute. Returns false if the caller omits it and there
  /// is no default.
  bool specialize(Attribute& attribute) const {
    if (attribute.reference.empty()) {
      if (attribute.graph)
        specialize(*(attribute.graph = std::make_shared<GraphProto>(*attribute.graph)));
    } else {
      const Attribute* given = caller_.find(attribute.reference);
      const auto fallback =
          std::ranges::find(function_.defaults, attribute.reference, &Attribute::name);
      if (given == nullptr && fallback == function_.defaults.end()) return false;
      const std::string name = std::exchange(attribute, given != nullptr ? *given : *fallback).name;
      set_text(attribute.rest, field::Attribute::Name, attribute.name = name);
    }
    if (attribute.tensor) attribute.tensor = copy_of(*attribute.tensor);
    return true;
  }

  /// Float tensors are cloned, so that each call trains its own.
  static std::shared_ptr<TensorProto> copy_of(const TensorProto& proto) {
    auto copy = std::make_shared<TensorProto>(proto);
    if (is_float(copy->dtype)) copy->tensor = copy->tensor.clone();
    return copy;
  }

  void specialize(GraphProto& graph) const {
    rename_declarations(graph, [this](const std::string& name) { return renamed(name); });
    for (auto& tensor : graph.initializers) {
      tensor = copy_of(*tensor);
      tensor->name = renamed(tensor->name);
    }
    for (NodeProto& node : graph.nodes) {
      if (!node.name.empty())
        set_text(node.rest, field::Node::Name, node.name = prefix_ + node.name);
      for (auto* names : {&node.inputs, &node.outputs}) {
        for (std::string& name : *names) name = renamed(name);
      }
      for (Attribute& attribute : std::exchange(node.attributes, {})) {
        if (specialize(attribute)) node.attributes.push_back(std::move(attribute));
      }
    }
  }

  const NodeProto& caller_;
  const FunctionProto& function_;
  std::string prefix_;
  std::map<std::string, std::string> names_;
};

struct Inliner {
  const std::vector<FunctionProto>& functions;
  Opsets opsets;
  int64_t calls = 0, nodes = 0;

  void expand(GraphProto& graph, const Opsets& imported, int depth) {
    if (depth > kDeepestDefinition) fail("its function calls itself without end");
    for (NodeProto& node : std::exchange(graph.nodes, {})) {
      if (depth > 0 && ++nodes > kMostNodes)
        fail("its functions come to over {} nodes", kMostNodes);
      const std::string domain = node.is_standard() ? "" : node.domain;
      if (imported.contains(domain)) opsets.emplace(domain, node.opset = imported.at(domain));
      const auto function = std::ranges::find_if(functions, [&](const FunctionProto& each) {
        return each.name == node.op_type && each.domain == node.domain &&
               each.overload == node.overload;
      });
      if (function == functions.end() || registry().find(node) != nullptr) {
        for (const Attribute& attribute : node.attributes) {
          if (attribute.graph) expand(*attribute.graph, imported, depth);
        }
        graph.nodes.push_back(std::move(node));
        continue;
      }
      const auto add_body = [&] {
        Call call(node, *function,
                  fmt::format("{}#{}/", node.name.empty() ? node.op_type : node.name, calls++));
        Opsets own = function->opsets;
        own.insert(imported.begin(), imported.end());
        expand(call.body, own, depth + 1);
        std::ranges::move(call.body.nodes, std::back_inserter(graph.nodes));
      };
      depth == 0 ? within(node.label(), add_body) : add_body();
    }
  }
};

bool has_external_data(const GraphProto& graph) {
  bool found = std::ranges::any_of(graph.initializers, &TensorProto::external);
  for (const NodeProto& node : graph.nodes) {
    for (const Attribute& each : node.attributes) {
      found = found || (each.tensor && each.tensor->external) ||
              (each.graph && has_external_data(*each.graph));
    }
  }
  return found;
}

}  // namespace

void inline_functions(ModelProto& model) {
  if (model.functions.empty()) return;
  Inliner inliner{model.functions, model.opsets};
  inliner.expand(model.graph, model.opsets, 0);
  if (inliner.opsets != model.opsets) set_opsets(model, inliner.opsets);
  // Function definitions are saved as their original bytes, which would point into the old external
  // data file. So drop them if any has external data.
  if (std::ranges::any_of(model.functions, has_external_data, &FunctionProto::body))
    std::erase_if(model.rest,
                  [](const auto& kept) { return kept.first == field::Model::Function; });
  model.functions.clear();
}

}  // namespace onnxgrad::onnx
