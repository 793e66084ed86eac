// Both graphs are renamed so that equal names mean the same tensor, and then put side by side.
#include "onnx/edit/encoder_decoder.hpp"

#include <cstring>

#include "core/fail.hpp"
#include "core/shape.hpp"
#include "onnx/io/fields.hpp"
#include "onnx/io/proto_builders.hpp"
#include "onnx/parameters/constant_kinds.hpp"

namespace onnxgrad::onnx {
namespace {

using Renaming = std::function<std::string(const std::string&)>;

void rename_values(GraphProto& graph, const Renaming& renamed) {
  rename_declarations(graph, renamed);
  for (const auto& tensor : graph.initializers) tensor->name = renamed(tensor->name);
  for (NodeProto& node : graph.nodes) {
    for (auto* names : {&node.inputs, &node.outputs}) {
      for (std::string& name : *names) name = name.empty() ? name : renamed(name);
    }
    for (const Attribute& attribute : node.attributes) {
      if (attribute.graph) rename_values(*attribute.graph, renamed);
    }
  }
}

/// Removes the declarations of the inputs and outputs that have those names.
void undeclare(GraphProto& graph, const std::vector<std::string>& names) {
  rename_declarations(graph,
                      [&](const std::string& name) { return contains(names, name) ? "" : name; });
  for (auto* declared : {&graph.inputs, &graph.outputs})
    std::erase_if(*declared, [](const ValueInfo& info) { return info.name.empty(); });
}

bool is_same_table(const Tensor& a, const Tensor& b) {
  return a.rank() == 2 && a.size() > 0 && a.dtype() == b.dtype() && a.shape() == b.shape() &&
         std::memcmp(a.data(), b.data(), a.bytes()) == 0 && !is_uniform(a);
}

template <class List>
void prepend_all(List& front, List& list) {
  list.insert(list.begin(), std::make_move_iterator(front.begin()),
              std::make_move_iterator(front.end()));
}

}  // namespace

ModelProto join_encoder_decoder(ModelProto encoder, ModelProto decoder) {
  GraphProto &first = encoder.graph, &second = decoder.graph;
  if (std::ranges::count(second.inputs, kEncoderOutput, &ValueInfo::name) == 0)
    fail("its decoder has no input \"{}\"", kEncoderOutput);
  Opsets opsets = decoder.opsets;
  for (const auto& [domain, version] : encoder.opsets) {
    if (opsets.emplace(domain, version).first->second != version)
      fail("its encoder has opset {}, but its decoder {}", version, opsets.at(domain));
  }
  if (!encoder.functions.empty()) fail("its encoder defines functions, which is not supported");

  std::map<std::string, std::string> kept{{first.outputs[0].name, kEncoderOutput}};
  std::vector<std::string> outputs, joined{kEncoderOutput};
  for (const ValueInfo& input : first.inputs) {
    kept[input.name] = input.name;
    if (input.name == "attention_mask") joined.emplace_back("encoder_attention_mask");
  }
  for (const ValueInfo& output : first.outputs) outputs.push_back(output.name);
  std::erase_if(first.initializers, [&](const auto& own) {
    const auto same = std::ranges::find_if(second.initializers, [&](const auto& other) {
      return is_same_table(own->tensor, other->tensor);
    });
    if (same != second.initializers.end()) kept[own->name] = (*same)->name;
    return same != second.initializers.end();
  });
  undeclare(first, outputs);
  rename_values(first, [&](const std::string& name) {
    return kept.contains(name) ? kept.at(name) : std::string(kEncoderPrefix) + name;
  });
  for (NodeProto& node : first.nodes) {
    if (node.name.empty()) continue;
    node.name = fmt::format("encoder{}{}", node.name.starts_with('/') ? "" : "/", node.name);
    set_text(node.rest, field::Node::Name, node.name);
  }
  undeclare(second, joined);
  rename_values(second, [&](const std::string& name) {
    if (name == "encoder_attention_mask" && joined.size() > 1) return std::string("attention_mask");
    return name == "input_ids" || name == "attention_mask" ? "decoder_" + name : name;
  });

  prepend_all(first.nodes, second.nodes);
  prepend_all(first.initializers, second.initializers);
  prepend_all(first.inputs, second.inputs);
  prepend_all(first.rest, second.rest);
  prepend_all(encoder.files, decoder.files);
  set_opsets(decoder, opsets);
  return decoder;
}

}  // namespace onnxgrad::onnx
