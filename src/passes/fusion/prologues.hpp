// Prologue fusion: computes a value inside the kernels that read it, so that it is never stored.
#pragma once

#include "passes/target.hpp"

namespace onnxgrad::ir {

/// This is for a large, cheap value that cannot be an epilogue of its one large operand's producer,
/// since it also depends on a reduction over that operand. The usual case is relu(batch_norm(x)).
void attach_prologues(Schedule& schedule, const Target& target);

}  // namespace onnxgrad::ir
