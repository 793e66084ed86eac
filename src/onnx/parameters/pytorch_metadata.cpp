// The metadata is parsed from the raw protobuf fields of the graph, its nodes and its value_info.
#include "onnx/parameters/pytorch_metadata.hpp"

#include "onnx/io/fields.hpp"
#include "onnx/io/message.hpp"
#include "onnx/io/proto_builders.hpp"
#include "onnx/parameters/constant_kinds.hpp"

namespace onnxgrad::onnx {
namespace {

/// The text of the metadata entry in `field`, if it has that key.
std::optional<std::string_view> note_in(const Field& field, std::string_view key) {
  const std::optional<Field> found = find_field(field.bytes(), field::Entry::Key);
  if (!found || found->bytes() != key) return std::nullopt;
  const std::optional<Field> value = find_field(field.bytes(), field::Entry::Value);
  return value ? value->bytes() : "";
}

/// The substrings between each occurrence of `opening` and the next apostrophe.
std::set<std::string_view> quoted_after(std::string_view text, std::string_view opening) {
  std::set<std::string_view> found;
  for (size_t at = 0; (at = text.find(opening, at)) != std::string_view::npos;) {
    at += opening.size();
    const std::string_view name = text.substr(at, text.find('\'', at) - at);
    found.insert(name);
    at += name.size() + 1;
  }
  return found;
}

struct Origin {
  bool is_parameter = false;
  std::set<std::string_view> sources;  // The tensor itself, or all that it was folded from.
};

std::map<std::string_view, Origin> noted_origins(const GraphProto& graph) {
  std::map<std::string_view, Origin> origins;
  for (const auto& [number, bytes] : graph.rest) {
    if (number != field::Graph::ValueInfo) continue;
    const std::string_view info = find_field(bytes, number).value().bytes();
    const std::optional<Field> name = find_field(info, field::ValueInfo::Name);
    each_field(info, [&](const Field& entry) {
      if (!name || entry.number() != field::ValueInfo::Metadata) return Keep::No;
      if (const auto kind = note_in(entry, "pkg.torch.export.graph_signature.InputSpec.kind"))
        origins[name->bytes()] = {*kind == "PARAMETER", {name->bytes()}};
      if (const auto list = note_in(entry, "pkg.onnxscript.optimizer.folded_from"))
        origins[name->bytes()].sources.merge(quoted_after(*list, "'"));
      return Keep::No;
    });
  }
  return origins;
}

/// The exporter keeps one of several equal tensors, with only that one's metadata. So if a module
/// has a parameter that is missing from the file (`unseen`), a uniform tensor that the module reads
/// may be that parameter. This removes such tensors from `constants`.
void doubt_merged(const GraphProto& graph, const std::set<std::string_view>& unseen,
                  std::set<std::string>& constants) {
  std::set<std::string_view> owners, read;
  for (const std::string_view name : unseen)
    owners.insert(name.substr(0, name.find('.') == name.npos ? 0 : name.rfind('.')));
  if (owners.empty()) return;
  for (const NodeProto& node : graph.nodes) {
    if (const auto module = module_of(node); module && owners.contains(*module))
      read.insert(node.inputs.begin(), node.inputs.end());
  }
  for (const auto& each : graph.initializers) {
    if (read.contains(each->name) && is_float(each->dtype) && is_uniform(each->tensor))
      constants.erase(each->name);
  }
}

}  // namespace

/// Parses an entry such as "['', 'encoder', 'encoder.norm', 'layer_norm']". The last item is the
/// function call, and the one before it is the module.
std::optional<std::string> module_of(const NodeProto& node) {
  const auto scopes = metadata_of(node.rest, field::Node::Metadata, "pkg.torch.onnx.name_scopes");
  if (scopes.empty()) return std::nullopt;
  const std::string_view modules = scopes.substr(0, scopes.rfind("', '"));
  return std::string(modules.substr(modules.rfind('\'') + 1));
}

Declarations declarations_of(const GraphProto& graph) try {
  const auto signature = metadata_of(graph.rest, field::Graph::Metadata,
                                     "pkg.torch.export.ExportedProgram.graph_signature");
  const auto parameters = quoted_after(signature, ": PARAMETER target='");
  // If the exported function only refers to its module, all weights are recorded as constants, and
  // the metadata is then of no use.
  if (parameters.empty()) return {};
  const auto listed = quoted_after(signature, " target='");
  const auto may_be_learned = [&](std::string_view name) {
    // A dotted name that the signature does not list comes from another module, whose graph was
    // merged into this one.
    return parameters.contains(name) || (name.find('.') != name.npos && !listed.contains(name));
  };
  Declarations found;
  std::set<std::string_view> unseen = parameters;
  for (const auto& [name, origin] : noted_origins(graph)) {
    if (origin.is_parameter) {
      found.parameters.emplace(name);
    } else if (std::ranges::none_of(origin.sources, may_be_learned)) {
      found.constants.emplace(name);
    }
    for (const std::string_view source : origin.sources) {
      unseen.erase(source);
      if (parameters.contains(source)) found.sources[std::string(name)].emplace(source);
    }
  }
  doubt_merged(graph, unseen, found.constants);
  return found;
} catch (const protozero::exception&) {
  return {};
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
