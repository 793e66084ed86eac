// Schedules as text, for dumps, profiles and the compiler's own errors.
#pragma once

#include "passes/schedule/schedule.hpp"

namespace onnxgrad::ir {

/// One line for a profile, such as `MatMul [64, 784] [784, 10] + Add Relu`.
std::string summary_of(const Launch& launch);

/// All that the launch does, on several lines. A view is printed as `temp7+16 float32 [2, 3] by
/// [3, 1]`: its buffer, offset, type, shape and strides, in elements.
std::string to_string(const Launch& launch, const Schedule& schedule);

/// Each launch, under a comment that names the ONNX node it serves. `note` gives further lines for
/// the launch of that number.
std::string to_string(const Schedule& schedule,
                      const std::function<std::string(size_t)>& note = nullptr);

}  // namespace onnxgrad::ir
