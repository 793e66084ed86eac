// Model::inspect and Model::to_dot, which describe a model without running it.
#include "core/text.hpp"
#include "onnx/edit/structure.hpp"
#include "onnx/edit/ties.hpp"
#include "onnx/lower/registry.hpp"
#include "train/model_state.hpp"

namespace onnxgrad {
namespace {

std::string dot_string(std::string_view text) {
  std::string quoted = "\"";
  for (const char letter : printable(text)) {
    if (letter == '"' || letter == '\\') quoted += '\\';
    quoted += letter;
    if (letter == '&') quoted += "amp;";  // Graphviz reads entities in any label.
  }
  return quoted + '"';
}

/// PyTorch gives such names to the weights that it makes by folding a norm into a convolution.
bool seems_folded(const Inspection& inspection) {
  return !inspection.operators.contains("BatchNormalization") &&
         std::ranges::any_of(inspection.parameters, [](const Inspection::Entry& entry) {
           return entry.name.starts_with("onnx::Conv_") || entry.name.ends_with(".weight_bias");
         });
}

/// The reasons why the model cannot be trained on the output that a loss reads by default.
std::vector<std::string> obstacles_in(const onnx::GraphProto& graph, const Inspection& inspection) {
  const auto output = std::ranges::find_if(graph.outputs, is_float, &ValueInfo::dtype);
  onnx::Names names{(output != graph.outputs.end() ? *output : graph.outputs[0]).name};
  onnx::GraphProto needed;
  for (const onnx::NodeProto* node : onnx::nodes_needed(graph, names))
    needed.nodes.push_back(*node);
  std::vector<std::string> found;
  onnx::each_node(needed, [&](const onnx::NodeProto& node) {
    if (onnx::registry().find(node) == nullptr) found.push_back(node.label() + " is not supported");
  });
  if (output == graph.outputs.end() && graph.outputs[0].dtype != DType::Undefined)
    found.emplace_back("it has no float output");
  if (inspection.parameters.empty())
    found.emplace_back("it has nothing to train: no float weight leads to an output");
  return found;
}

}  // namespace

std::map<std::string, bool> operators() { return onnx::registry().list(); }

Inspection Model::inspect() const {
  const std::lock_guard lock(state_->mutex);
  const onnx::GraphProto& graph = state_->proto.graph;
  Inspection result;
  for (const auto& [domain, number] : state_->proto.opsets) {
    result.opsets[domain.empty() ? "ai.onnx" : domain] = number;
  }
  onnx::each_node(graph, [&](const onnx::NodeProto& node) { ++result.operators[node.op_type]; });
  for (const onnx::Weight& weight : state_->weights.all()) {
    if (weight.kind == onnx::Weight::Other) continue;
    (weight.kind == onnx::Weight::Statistic ? result.statistics : result.parameters)
        .push_back({weight.name, weight.proto->dtype, weight.storage().shape()});
  }
  for (const onnx::Exclusion& exclusion : state_->weights.exclusions()) {
    result.not_trained.emplace_back(exclusion.name, exclusion.reason);
  }
  result.unsupported = onnx::unsupported_operators(graph);
  result.obstacles = obstacles_in(graph, result);
  const std::vector<onnx::SharedEmbedding> shared = onnx::find_shared_embeddings(state_->weights);
  for (const onnx::SharedEmbedding& each : shared) {
    result.notes.push_back(
        fmt::format("\"{}\" is a copy of \"{}\", an embedding. They are trained as one.",
                    each.copy->name, each.table->name));
  }
  for (const auto& [kept, copy] : onnx::find_copies(state_->weights)) {
    const auto is_shared = [&, &kept = kept, &copy = copy](const onnx::SharedEmbedding& each) {
      return each.copy->name == kept || each.copy->name == copy;
    };
    if (std::ranges::any_of(shared, is_shared)) continue;
    result.notes.push_back(
        fmt::format("\"{1}\" is a copy of \"{0}\", perhaps transposed. They are trained apart, "
                    "unless tie(\"{0}\", \"{1}\") or --tie joins them.",
                    kept, copy));
  }
  if (seems_folded(result)) {
    result.notes.emplace_back(
        "BatchNormalization seems folded into the convolutions, and any Dropout is gone. The file "
        "still fine-tunes. To keep both, export with torch.onnx.export(..., dynamo=False, "
        "training=torch.onnx.TrainingMode.TRAINING, do_constant_folding=False).");
  }
  return result;
}

std::string Model::to_dot() const {
  const std::lock_guard lock(state_->mutex);
  const onnx::GraphProto& graph = state_->proto.graph;
  std::string text = "digraph model {\n  node [shape=box];\n";
  std::map<std::string_view, std::string> makers;
  const auto add = [&](std::string_view label, std::string_view style) {
    std::string id = fmt::format("n{}", text.size());
    text += fmt::format("  {} [label={}{}];\n", id, dot_string(label), style);
    return id;
  };
  const auto connect = [&](std::string_view name, const std::string& id) {
    if (makers.contains(name)) text += fmt::format("  {} -> {};\n", makers[name], id);
  };
  for (const ValueInfo& input : inputs()) makers[input.name] = add(input.name, ", shape=ellipse");
  for (const onnx::Weight& weight : state_->weights.all()) {
    makers[weight.name] =
        add(fmt::format("{} {}", weight.name, weight.storage().shape()), ", style=filled");
  }
  for (const onnx::NodeProto& node : graph.nodes) {
    if (node.is("Constant")) continue;
    const std::string id = add(node.op_type, "");
    for (const std::string& name : node.inputs) connect(name, id);
    for (const std::string& name : node.outputs) {
      if (!name.empty()) makers[name] = id;
    }
  }
  for (const ValueInfo& output : outputs())
    connect(output.name, add(output.name, ", shape=ellipse"));
  return text + "}\n";
}

}  // namespace onnxgrad
