// Describing a declaration.
#include "onnxgrad/value_info.hpp"

#include "core/fail.hpp"

namespace onnxgrad {

std::string to_string(const ValueInfo& info) {
  if (info.is_optional || info.is_sequence) {
    return fmt::format("{}{}{}", info.is_optional ? "optional " : "",
                       info.is_sequence ? "sequence of " : "",
                       to_string({info.name, info.dtype, info.shape}));
  }
  const std::string_view type = info.is_text ? "string" : name_of(info.dtype);
  if (!info.shape) return fmt::format("{} of any shape", type);
  std::vector<std::string> sizes;
  for (const Dimension& dimension : *info.shape) {
    const auto* size = std::get_if<int64_t>(&dimension);
    const auto* name = std::get_if<std::string>(&dimension);
    sizes.push_back(size != nullptr ? std::to_string(*size) : name != nullptr ? *name : "?");
  }
  return fmt::format("{} [{}]", type, fmt::join(sizes, ", "));
}

}  // namespace onnxgrad
