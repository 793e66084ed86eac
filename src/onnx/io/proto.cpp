// Attribute lookup, and the names of types and nodes for error messages.
#include "onnx/io/proto.hpp"

#include <algorithm>

#include "core/fail.hpp"

namespace onnxgrad::onnx {

std::string type_named(int64_t number) {
  return number == 8                    ? "string"
         : number == 14 || number == 15 ? "complex"
                                        : fmt::format("number {}", number);
}

const Attribute* NodeProto::find(std::string_view attribute) const {
  const auto found = std::ranges::find(attributes, attribute, &Attribute::name);
  return found == attributes.end() ? nullptr : &*found;
}

std::string NodeProto::label() const {
  if (!name.empty() || outputs.empty()) return fmt::format("node \"{}\" ({})", name, op_type);
  return fmt::format("the node that makes \"{}\" ({})", outputs[0], op_type);
}

}  // namespace onnxgrad::onnx
