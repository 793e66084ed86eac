// Parses an ONNX model from protobuf wire format with protozero, without generated code. Bare
// numbers are field numbers and enum values from onnx.proto.
#include "core/file_kinds.hpp"
#include "core/platform/files.hpp"
#include "onnx/io/fields.hpp"
#include "onnx/io/message.hpp"
#include "onnx/io/tensor_reader.hpp"

namespace onnxgrad::onnx {
namespace {

constexpr int kDeepestSubgraph = 64;

Dimension parse_dimension(std::string_view bytes) {
  if (const auto size = find_field(bytes, 1); size && size->integer() >= 0) return size->integer();
  if (const auto name = find_field(bytes, 2); name && !name->bytes().empty()) return name->text();
  return {};
}

ValueInfo parse_value_info(std::string_view bytes) {
  ValueInfo info;
  if (const auto name = find_field(bytes, 1)) info.name = name->text();
  std::optional<Field> type = find_field(bytes, 2);
  // Unwrap TypeProto's optional_type (9), sequence_type (4) and map_type (5) to the element type.
  const auto enter = [&](uint32_t kind, uint32_t inner) {
    const std::optional<Field> found = type ? find_field(type->bytes(), kind) : type;
    if (found) type = find_field(found->bytes(), inner);
    return found.has_value();
  };
  info.is_optional = enter(9, 1);
  info.is_sequence = enter(4, 1);
  const bool is_map = enter(5, 2);
  // ZipMap's sequence of maps is represented by the matrix that it is built from.
  if (is_map) info.is_sequence = false;
  const auto tensor = type ? find_field(type->bytes(), 1) : type;
  if (!tensor) return info;
  if (const auto element = find_field(tensor->bytes(), 1)) {
    info.dtype = dtype_numbered(element->integer());
    info.is_text = element->integer() == 8;  // TensorProto.STRING
  }
  if (const auto shape = find_field(tensor->bytes(), 2); shape && !is_map) {
    info.shape.emplace();
    each_field(shape->bytes(), [&](const Field& field) {
      if (field.number() == 1) info.shape->push_back(parse_dimension(field.bytes()));
      return Keep::No;
    });
  }
  return info;
}

void add_opset(std::string_view bytes, Opsets& opsets) {
  const auto domain = find_field(bytes, field::Opset::Domain);
  const auto version = find_field(bytes, field::Opset::Version);
  const bool standard = !domain || domain->bytes() == "ai.onnx";
  opsets[standard ? "" : domain->text()] = version ? version->integer() : 0;
}

struct Reader {
  Loading& loading;

  Attribute attribute(std::string_view bytes, int depth) const {
    using Number = field::Attribute;
    Attribute result;
    result.rest = each_field(bytes, [&](const Field& field) {
      switch (field.number()) {
        case Number::Name: result.name = field.text(); break;
        case Number::Float:
        case Number::Floats: field.append_to(result.floats); break;
        case Number::Integer:
        case Number::Integers: field.append_to(result.integers); break;
        case Number::Text:
        case Number::Texts: result.texts.push_back(field.text()); break;
        case Number::Reference: result.reference = field.text(); break;
        case Number::Tensor: result.tensor = parse_tensor(field.bytes(), loading); return Keep::No;
        case Number::Graph:
          if (!result.graph) result.graph = std::make_shared<GraphProto>();
          merge_graph(field.bytes(), depth + 1, *result.graph);
          return Keep::No;
        default: break;
      }
      return Keep::Yes;
    });
    // Some writers omit a single value that is zero or empty. Types 1 to 3 are FLOAT, INT and
    // STRING.
    if (const auto type = find_field(bytes, Number::Type)) {
      if (type->integer() == 1) result.floats.resize(1);
      if (type->integer() == 2) result.integers.resize(1);
      if (type->integer() == 3) result.texts.resize(1);
    }
    return result;
  }

  NodeProto node(std::string_view bytes, int depth) const {
    using Number = field::Node;
    NodeProto result;
    result.rest = each_field(bytes, [&](const Field& field) {
      switch (field.number()) {
        case Number::Input: result.inputs.push_back(field.text()); return Keep::No;
        case Number::Output: result.outputs.push_back(field.text()); return Keep::No;
        case Number::Attribute:
          result.attributes.push_back(attribute(field.bytes(), depth));
          return Keep::No;
        case Number::Name: result.name = field.text(); break;
        case Number::OpType: result.op_type = field.text(); break;
        case Number::Domain: result.domain = field.text(); break;
        case Number::Overload: result.overload = field.text(); break;
        default: break;
      }
      return Keep::Yes;
    });
    return result;
  }

  FunctionProto function(std::string_view bytes) const {
    using Number = field::Function;
    FunctionProto result;
    each_field(bytes, [&](const Field& field) {
      switch (field.number()) {
        case Number::Name: result.name = field.text(); break;
        case Number::Domain: result.domain = field.text(); break;
        case Number::Overload: result.overload = field.text(); break;
        case Number::Input: result.inputs.push_back(field.text()); break;
        case Number::Output: result.outputs.push_back(field.text()); break;
        case Number::Default: result.defaults.push_back(attribute(field.bytes(), 0)); break;
        case Number::Node: result.body.nodes.push_back(node(field.bytes(), 0)); break;
        case Number::Opset: add_opset(field.bytes(), result.opsets); break;
        default: break;
      }
      return Keep::No;
    });
    return result;
  }

  /// Parses a graph into `result`. Protobuf allows a message to come in several parts, which merge.
  void merge_graph(std::string_view bytes, int depth, GraphProto& result) const {
    using Number = field::Graph;
    if (depth > kDeepestSubgraph) fail("subgraphs nest more than {} deep", kDeepestSubgraph);
    RawFields rest = each_field(bytes, [&](const Field& field) {
      switch (field.number()) {
        case Number::Node: result.nodes.push_back(node(field.bytes(), depth)); return Keep::No;
        case Number::Initializer:
          result.initializers.push_back(parse_tensor(field.bytes(), loading));
          return Keep::No;
        case Number::Input: result.inputs.push_back(parse_value_info(field.bytes())); break;
        case Number::Output: result.outputs.push_back(parse_value_info(field.bytes())); break;
        case Number::SparseInitializer: fail("sparse initializers are not supported");
        default: break;
      }
      return Keep::Yes;
    });
    std::ranges::move(rest, std::back_inserter(result.rest));
  }
};

ModelProto model_from(std::string_view bytes, Loading& loading) {
  refuse_other_kinds(bytes, kOnnxFile);
  ModelProto model;
  const Reader reader{loading};
  try {
    model.rest = each_field(bytes, [&](const Field& field) {
      if (field.number() == field::Model::Graph) {
        reader.merge_graph(field.bytes(), 0, model.graph);
        return Keep::No;
      }
      if (field.number() == field::Model::Opset) add_opset(field.bytes(), model.opsets);
      if (field.number() == field::Model::Function) {
        model.functions.push_back(reader.function(field.bytes()));
      }
      return Keep::Yes;
    });
  } catch (const protozero::end_of_buffer_exception&) {
    // An ONNX file normally starts with byte 8, the tag of its ir_version field.
    if (bytes[0] != 8) fail("it is cut short or damaged, or not an ONNX model");
    fail(
        "it is cut short, as by a download that did not finish, or damaged: it ends after {} bytes",
        bytes.size());
  } catch (const protozero::exception&) {
    fail("it is damaged, or not an ONNX model");
  }
  if (model.graph.outputs.empty()) fail("it has no graph with outputs: it is not an ONNX model");
  if (model.opsets.empty()) fail("it names no opset: it is cut short, or not an ONNX model");
  each_node(model.graph, [&](NodeProto& node) {
    const auto found = model.opsets.find(node.is_standard() ? "" : node.domain);
    if (found != model.opsets.end()) node.opset = found->second;
  });
  loading.copies.finish();
  if (loading.path) model.files = {*loading.path};
  for (const auto& entry : loading.external_files) model.files.push_back(entry.first);
  if (loading.locations.size() == 1)
    model.data_name = std::filesystem::path(*loading.locations.begin()).filename().string();
  return model;
}

}  // namespace

ModelProto parse_model(std::string_view bytes) {
  Loading loading;
  return model_from(bytes, loading);
}

ModelProto read_model(const std::filesystem::path& path, int64_t& allowance) {
  Loading loading{std::make_shared<const MappedFile>(path), std::filesystem::absolute(path),
                  allowance};
  ModelProto model = model_from(loading.file->bytes(), loading);
  allowance = loading.allowance;
  return model;
}

}  // namespace onnxgrad::onnx
