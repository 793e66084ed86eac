// Describing the parts of a file.
#include "onnx/proto.hpp"

#include <algorithm>

#include "core/fail.hpp"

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
