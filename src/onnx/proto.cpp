// Describing the parts of a file.
#include "onnx/proto.hpp"

#include <algorithm>

#include "core/fail.hpp"

namespace onnxgrad {

std::string to_string(const ValueInfo& info) {
  if (info.is_optional || info.is_sequence) {
    return fmt::format("{}{}{}", info.is_optional ? "optional " : "",
                       info.is_sequence ? "sequence of " : "",
                       to_string({info.name, info.dtype, info.shape}));
  }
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

}  // namespace onnx
}  // namespace onnxgrad
