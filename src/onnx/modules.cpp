// Reading a node's metadata.
#include "onnx/modules.hpp"

#include "onnx/fields.hpp"
#include "onnx/message.hpp"

namespace onnxgrad::onnx {

/// From a note such as "['', 'encoder', 'encoder.norm', 'layer_norm']", whose last entry is the
/// call.
std::optional<std::string> module_of(const NodeProto& node) try {
  for (const auto& [number, bytes] : node.rest) {
    const std::optional<Field> entry =
        number == field::Node::Metadata ? find_field(bytes, number) : std::nullopt;
    const std::optional<Field> key = entry ? find_field(entry->bytes(), field::Entry::Key) : entry;
    if (!key || key->bytes() != "pkg.torch.onnx.name_scopes") continue;
    const std::optional<Field> value = find_field(entry->bytes(), field::Entry::Value);
    const std::string_view scopes = value ? value->bytes() : "";
    const std::string_view modules = scopes.substr(0, scopes.rfind("', '"));
    return std::string(modules.substr(modules.rfind('\'') + 1));
  }
  return std::nullopt;
} catch (const protozero::exception&) {
  return std::nullopt;  // A damaged note changes no result.
}

std::vector<std::string> names_as_read(const NodeProto& node, size_t index) {
  std::vector<std::string> names(node.name.empty() ? 0 : 1, node.name);
  const std::string module = module_of(node).value_or("");
  if (module.empty()) return names;
  names.push_back(module);
  if (index == 1 && (node.op_type.starts_with("MatMul") || node.is("Gemm")))
    names.push_back(module + ".weight");
  return names;
}

}  // namespace onnxgrad::onnx
