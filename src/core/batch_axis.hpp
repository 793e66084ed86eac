// Finds the batch axis of a model's inputs from the names of their symbolic dimensions.
#pragma once

#include <span>

#include "onnxgrad/value_info.hpp"

namespace onnxgrad {

/// The first name of an axis that has "batch" in it. Empty if there is none.
std::string batch_axis_name(std::span<const ValueInfo> inputs);
std::optional<int> axis_named(const ValueInfo& input, const std::string& name);

}  // namespace onnxgrad
