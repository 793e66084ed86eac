// The schedule verifier, which finds faults of the passes after layout.
#pragma once

#include "passes/schedule/schedule.hpp"

namespace onnxgrad::ir {

/// Raises an error that prints the first step which breaks one of these rules:
/// - Each view lies within its buffer, and no input or constant is written.
/// - A temporary is written before it is read, and each output is written.
/// - Each view of an expression has its size, and each instruction reads only earlier ones.
/// - State is written only after the last step that can fail, which is the commit point.
void verify(const Schedule& schedule);

}  // namespace onnxgrad::ir
