// Each builder sets both the decoded members and the encoded bytes in `rest`, which the writer
// copies.
#include "onnx/io/proto_builders.hpp"

#include <protozero/pbf_writer.hpp>

#include "onnx/io/fields.hpp"
#include "onnx/io/int4_packing.hpp"
#include "onnx/io/message.hpp"

namespace onnxgrad::onnx {
namespace {

/// ONNX's numbers for the types of attributes, in the order of AttributeValue.
constexpr std::array<int64_t, std::variant_size_v<AttributeValue>> kAttributeTypes{2, 1, 3, 7,
                                                                                   6, 8, 4};

void add(RawFields& fields, uint32_t number, const std::string& bytes) {
  protozero::pbf_writer(fields.emplace_back(number, "").second).add_string(number, bytes);
}
void add(RawFields& fields, uint32_t number, int64_t value) {
  protozero::pbf_writer(fields.emplace_back(number, "").second).add_int64(number, value);
}
void add(RawFields& fields, uint32_t number, float value) {
  protozero::pbf_writer(fields.emplace_back(number, "").second).add_float(number, value);
}
void add(RawFields& fields, uint32_t number, const RawFields& message) {
  std::string bytes;
  for (const auto& entry : message) bytes += entry.second;
  add(fields, number, bytes);
}

/// Decodes a ValueInfoProto, which is field `number` of a graph, into its name and its fields.
std::pair<std::string, RawFields> declaration_in(const std::string& bytes, uint32_t number) {
  std::string name;
  RawFields info = each_field(find_field(bytes, number).value().bytes(), [&](const Field& field) {
    if (field.number() == field::ValueInfo::Name) name = field.text();
    return Keep::Yes;
  });
  return {name, info};
}

RawFields encoded(const ValueInfo& info) {
  RawFields shape, tensor, type, result;
  for (const Dimension& dimension : info.shape.value_or(std::vector<Dimension>())) {
    RawFields one;
    if (const auto* size = std::get_if<int64_t>(&dimension)) add(one, 1, *size);
    if (const auto* name = std::get_if<std::string>(&dimension)) add(one, 2, *name);
    add(shape, 1, one);
  }
  add(tensor, 1, static_cast<int64_t>(info.dtype));
  add(tensor, 2, shape);
  add(type, 1, tensor);
  add(result, 1, info.name);
  add(result, 2, type);
  return result;
}

/// The key or value (`part`) of a metadata entry. Empty unless `kept` is a well-formed entry with
/// field number `number`.
std::string_view metadata_part(const RawFields::value_type& kept, uint32_t number,
                               uint32_t part) try {
  if (kept.first != number) return {};
  const std::optional<Field> found =
      find_field(find_field(kept.second, kept.first).value().bytes(), part);
  return found ? found->bytes() : std::string_view();
} catch (const protozero::exception&) {
  return {};
}

/// The ir_version to write for an opset. It rises by one at each opset listed.
int64_t format_version_for(int64_t opset) {
  int64_t version = 4;  // Before it, each initializer had to be an input too.
  for (const int64_t first : {10, 11, 12, 15, 19, 21, 23, 24, 25})
    version += opset >= first ? 1 : 0;
  return version;
}

/// The attribute's variant index in AttributeValue. If the file omits the type, the contents
/// decide.
size_t kind_of(const Attribute& attribute) {
  for (const auto& [number, bytes] : attribute.rest) {
    const std::optional<Field> type =
        number == field::Attribute::Type ? find_field(bytes, number) : std::nullopt;
    if (type) return std::ranges::find(kAttributeTypes, type->integer()) - kAttributeTypes.begin();
  }
  if (attribute.tensor) return 6;
  const size_t count = attribute.integers.size() + attribute.floats.size() + attribute.texts.size();
  return (!attribute.floats.empty() ? 1 : !attribute.texts.empty() ? 2 : 0) + (count == 1 ? 0 : 3);
}

AttributeValue value_of(const Attribute& attribute) {
  switch (attribute.graph ? kAttributeTypes.size() : kind_of(attribute)) {
    case 0: return attribute.integers.at(0);
    case 1: return double{attribute.floats.at(0)};
    case 2: return attribute.texts.at(0);
    case 3: return attribute.integers;
    case 4: return std::vector<double>(attribute.floats.begin(), attribute.floats.end());
    case 5: return attribute.texts;
    default:
      if (attribute.tensor && attribute.tensor->tensor.defined())
        return unpacked(*attribute.tensor).clone();
      fail("the attribute \"{}\" is of a kind that is not supported", attribute.name);
  }
}

}  // namespace

std::shared_ptr<TensorProto> make_tensor(const std::string& name, const Tensor& value) {
  if (!value.defined()) fail("a constant must be an array of numbers");
  return share_tensor(name, value.clone());
}

std::shared_ptr<TensorProto> share_tensor(const std::string& name, const Tensor& value) {
  const auto number = static_cast<int64_t>(value.dtype());
  TensorProto proto{name, value.dtype(), value, number, field::Tensor::Raw, false, {}};
  for (const int64_t size : value.shape()) add(proto.rest, field::Tensor::Dims, size);
  add(proto.rest, field::Tensor::Type, number);
  return std::make_shared<TensorProto>(std::move(proto));
}

Attribute make_attribute(const std::string& name, const AttributeValue& value) {
  using Number = field::Attribute;
  Attribute result{name, {}, {}, {}, nullptr, nullptr, {}};
  const auto append = [&](const auto& one) {
    using T = std::decay_t<decltype(one)>;
    const bool is_list = !std::holds_alternative<T>(value);
    if constexpr (std::is_same_v<T, int64_t>) {
      add(result.rest, is_list ? Number::Integers : Number::Integer,
          result.integers.emplace_back(one));
    } else if constexpr (std::is_same_v<T, double>) {
      add(result.rest, is_list ? Number::Floats : Number::Float, result.floats.emplace_back(one));
    } else if constexpr (std::is_same_v<T, std::string>) {
      add(result.rest, is_list ? Number::Texts : Number::Text, result.texts.emplace_back(one));
    } else {
      result.tensor = make_tensor("", one);
    }
  };
  std::visit(
      [&]<class T>(const T& given) {
        if constexpr (std::ranges::range<T> && !std::is_same_v<T, std::string>) {
          for (const auto& one : given) append(one);
        } else {
          append(given);
        }
      },
      value);
  add(result.rest, Number::Name, name);
  add(result.rest, Number::Type, kAttributeTypes[value.index()]);
  return result;
}

NodeProto make_node(std::string_view op, std::vector<std::string> inputs,
                    std::vector<std::string> outputs, const NodeAttributes& attributes) {
  NodeProto node;
  const size_t dot = op.rfind('.');
  node.op_type = op.substr(dot + 1);
  if (dot != std::string_view::npos && op.substr(0, dot) != "ai.onnx")
    node.domain = op.substr(0, dot);
  node.inputs = std::move(inputs);
  node.outputs = std::move(outputs);
  for (const auto& [name, value] : attributes)
    node.attributes.push_back(make_attribute(name, value));
  add(node.rest, field::Node::OpType, node.op_type);
  if (!node.domain.empty()) add(node.rest, field::Node::Domain, node.domain);
  return node;
}

ModelProto make_model(GraphProto graph, const Opsets& opsets) {
  add(graph.rest, field::Graph::Name, std::string("graph"));
  for (const ValueInfo& info : graph.inputs) add(graph.rest, field::Graph::Input, encoded(info));
  for (const ValueInfo& info : graph.outputs) add(graph.rest, field::Graph::Output, encoded(info));
  ModelProto model{std::move(graph), {}, {}};
  add(model.rest, field::Model::Producer, std::string("onnxgrad"));
  set_opsets(model, opsets);
  return model;
}

void set_opsets(ModelProto& model, const Opsets& opsets) {
  int64_t version = format_version_for(opsets.contains("") ? opsets.at("") : 1);
  std::erase_if(model.rest, [&](const auto& kept) {
    if (kept.first != field::Model::Version) return kept.first == field::Model::Opset;
    if (const auto old = find_field(kept.second, kept.first))
      version = std::max(version, old->integer());
    return true;
  });
  add(model.rest, field::Model::Version, version);
  for (const auto& [domain, number] : model.opsets = opsets) {
    RawFields entry;
    add(entry, field::Opset::Domain, domain);
    add(entry, field::Opset::Version, number);
    add(model.rest, field::Model::Opset, entry);
  }
}

std::string_view metadata_of(const RawFields& fields, uint32_t number, std::string_view key) {
  const auto found = std::ranges::find(fields, key, [&](const auto& kept) {
    return metadata_part(kept, number, field::Entry::Key);
  });
  return found == fields.end() ? "" : metadata_part(*found, number, field::Entry::Value);
}

std::string metadata_of(const ModelProto& model, std::string_view key) {
  return std::string(metadata_of(model.rest, field::Model::Metadata, key));
}

void set_metadata(ModelProto& model, const std::string& key, const std::string& value) {
  if (metadata_of(model, key) == value) return;
  std::erase_if(model.rest, [&](const auto& kept) {
    return metadata_part(kept, field::Model::Metadata, field::Entry::Key) == key;
  });
  RawFields entry;
  add(entry, field::Entry::Key, key);
  add(entry, field::Entry::Value, value);
  if (!value.empty()) add(model.rest, field::Model::Metadata, entry);
}

void set_texts(RawFields& fields, uint32_t number, const std::vector<std::string>& texts) {
  std::erase_if(fields, [&](const auto& kept) { return kept.first == number; });
  for (const std::string& text : texts) add(fields, number, text);
}

void set_text(RawFields& fields, uint32_t number, const std::string& text) {
  set_texts(fields, number, {text});
}

void rename_declarations(GraphProto& graph,
                         const std::function<std::string(const std::string&)>& renamed) try {
  RawFields rest;
  for (const auto& [number, bytes] : graph.rest) {
    if (number < field::Graph::Input || number > field::Graph::ValueInfo) {
      rest.emplace_back(number, bytes);
      continue;
    }
    auto [name, info] = declaration_in(bytes, number);
    if (name = renamed(name); name.empty()) continue;
    set_text(info, field::ValueInfo::Name, name);
    add(rest, number, info);
  }
  graph.rest = std::move(rest);
  // Removed inputs and outputs only lose their names here, since callers hold pointers to the
  // others.
  for (auto* declared : {&graph.inputs, &graph.outputs}) {
    for (ValueInfo& info : *declared) info.name = renamed(info.name);
  }
} catch (const protozero::exception&) {
  fail("the declaration of a value is damaged");
}

void copy_declarations(GraphProto& graph,
                       const std::multimap<std::string, std::string>& copies) try {
  for (size_t i = 0, count = graph.rest.size(); i < count; ++i) {
    if (graph.rest[i].first != field::Graph::ValueInfo) continue;
    auto [name, info] = declaration_in(graph.rest[i].second, field::Graph::ValueInfo);
    for (auto [copy, end] = copies.equal_range(name); copy != end; ++copy) {
      set_text(info, field::ValueInfo::Name, copy->second);
      add(graph.rest, field::Graph::ValueInfo, info);
    }
  }
} catch (const protozero::exception&) {
  fail("the declaration of a value is damaged");
}

void prepend_output(GraphProto& graph, const ValueInfo& info) {
  RawFields one;
  add(one, field::Graph::Output, encoded(info));
  graph.rest.insert(graph.rest.begin(), one[0]);
  graph.outputs.insert(graph.outputs.begin(), info);
}

void redeclare(GraphProto& graph, const std::function<bool(ValueInfo&)>& change) {
  for (const auto& [side, declared] :
       {std::pair(field::Graph::Input, &graph.inputs), {field::Graph::Output, &graph.outputs}}) {
    auto info = declared->begin();
    for (auto& [number, bytes] : graph.rest) {
      if (number != side || info == declared->end()) continue;
      if (change(*info)) {
        RawFields one;
        add(one, number, encoded(*info));
        bytes = one[0].second;
      }
      ++info;
    }
  }
}

NodeAttributes attributes_of(const NodeProto& node) {
  NodeAttributes values;
  for (const Attribute& attribute : node.attributes) {
    if (!attribute.name.starts_with("__")) values[attribute.name] = value_of(attribute);
  }
  return values;
}

}  // namespace onnxgrad::onnx
