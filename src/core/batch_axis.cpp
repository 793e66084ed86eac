// Searching declared shapes.
#include "core/batch_axis.hpp"

#include "core/text.hpp"

namespace onnxgrad {

std::string batch_axis_name(std::span<const ValueInfo> inputs) {
  for (const ValueInfo& input : inputs) {
    for (const Dimension& size : input.shape.value_or(std::vector<Dimension>())) {
      const auto* name = std::get_if<std::string>(&size);
      if (name != nullptr && lowercase(*name).find("batch") != std::string::npos) return *name;
    }
  }
  return "";
}

std::optional<int> axis_named(const ValueInfo& input, const std::string& name) {
  for (int axis = 0; input.shape && axis < std::ssize(*input.shape); ++axis) {
    const auto* own = std::get_if<std::string>(&(*input.shape)[axis]);
    if (own != nullptr && *own == name) return axis;
  }
  return std::nullopt;
}

}  // namespace onnxgrad
