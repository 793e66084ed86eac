// The schedule verifier, which catches bugs in layout and the passes after it.
#pragma once

#include "passes/schedule/schedule.hpp"

namespace onnxgrad::ir {

/// Raises an error that prints the first launch which breaks one of these rules:
/// - Each view lies within its buffer, and no input or constant is written.
/// - A temporary is written before it is read, and each output is written.
/// - Each view of an expression has the expression's size. Instructions read only earlier ones.
/// - State is written only after the last launch that can fail, which is the commit point.
void verify(const Schedule& schedule);

}  // namespace onnxgrad::ir
