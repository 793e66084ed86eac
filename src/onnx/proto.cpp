// Describing and making the parts of a file.
#include "onnx/proto.hpp"

#include <protozero/pbf_writer.hpp>

#include "core/fail.hpp"
#include "onnx/fields.hpp"

namespace onnxgrad {

std::string to_string(const ValueInfo& info) {
  if (!info.shape) return fmt::format("{} of any shape", info.dtype);
  std::vector<std::string> sizes;
  for (const Dimension& dimension : *info.shape) {
    const auto* size = std::get_if<int64_t>(&dimension);
    const auto* name = std::get_if<std::string>(&dimension);
    sizes.push_back(size != nullptr ? std::to_string(*size) : name != nullptr ? *name : "?");
  }
  return fmt::format("{} [{}]", info.dtype, fmt::join(sizes, ", "));
}

namespace onnx {
namespace {

template <class Add>
void add_raw(RawFields& fields, uint32_t number, const Add& add) {
  protozero::pbf_writer writer(fields.emplace_back(number, "").second);
  add(writer, number);
}

void add_text(RawFields& fields, uint32_t number, const std::string& text) {
  add_raw(fields, number, [&](auto& writer, uint32_t tag) { writer.add_string(tag, text); });
}

void add_integer(RawFields& fields, uint32_t number, int64_t value) {
  add_raw(fields, number, [&](auto& writer, uint32_t tag) { writer.add_int64(tag, value); });
}

}  // namespace

const Attribute* NodeProto::find(std::string_view attribute) const {
  const auto found = std::ranges::find(attributes, attribute, &Attribute::name);
  return found == attributes.end() ? nullptr : &*found;
}

std::string NodeProto::label() const {
  if (!name.empty() || outputs.empty()) return fmt::format("node \"{}\" ({})", name, op_type);
  return fmt::format("the node that makes \"{}\" ({})", outputs[0], op_type);
}

NodeProto make_node(const std::string& op_type, std::vector<std::string> inputs,
                    std::vector<std::string> outputs, std::vector<Attribute> attributes) {
  NodeProto node{"", op_type, "", std::move(inputs), std::move(outputs), std::move(attributes), {}};
  add_text(node.rest, field::Node::OpType, op_type);
  return node;
}

Attribute make_attribute(const std::string& name, int64_t value) {
  constexpr int64_t kIntegerType = 2;
  Attribute attribute{name, {}, {value}, {}, nullptr, nullptr, {}};
  add_text(attribute.rest, field::Attribute::Name, name);
  add_integer(attribute.rest, field::Attribute::Integer, value);
  add_integer(attribute.rest, field::Attribute::Type, kIntegerType);
  return attribute;
}

}  // namespace onnx
}  // namespace onnxgrad
