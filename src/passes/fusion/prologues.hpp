// Making a value inside the kernels that read it, so that it never reaches memory.
#pragma once

#include "passes/target.hpp"

namespace onnxgrad::ir {

/// This is for a large, cheap value that cannot join the step that makes its one large operand,
/// since it waits for a sum over that. A normalised and activated image is the usual one.
void attach_prologues(Schedule& schedule, const Target& target);

}  // namespace onnxgrad::ir
