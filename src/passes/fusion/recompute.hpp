// Computing activations again, in place of keeping them.
#pragma once

#include "passes/schedule/schedule.hpp"

namespace onnxgrad::ir {

/// An elementwise result of the forward pass is made anew for the backward pass, if that keeps its
/// operands anyway.
void recompute_activations(Schedule& schedule);

}  // namespace onnxgrad::ir
