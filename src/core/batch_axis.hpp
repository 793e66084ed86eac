// Finds the batch axis of a model's inputs from the names of their symbolic dimensions.
#pragma once

#include <span>

#include "onnxgrad/value_info.hpp"

namespace onnxgrad {

/// The first name of an axis that has "batch" in it. Empty if there is none.
std::string batch_axis_name(std::span<const ValueInfo> inputs);
std::optional<int> axis_named(const ValueInfo& input, const std::string& name);

/// The first axis of the first input, if the file fixes it.
inline std::optional<int64_t> fixed_batch_size(const std::vector<ValueInfo>& inputs) {
  if (inputs.empty()) return std::nullopt;
  const auto& shape = inputs[0].shape;
  const auto* fixed = shape && !shape->empty() ? std::get_if<int64_t>(shape->data()) : nullptr;
  return fixed != nullptr && *fixed > 0 ? std::optional(*fixed) : std::nullopt;
}

}  // namespace onnxgrad
