// Recomputes elementwise activations in the backward pass, so that they need not be kept. Unlike
// rematerialize.hpp, this needs no memory limit and never repeats a matmul or convolution.
#pragma once

#include "passes/schedule/schedule.hpp"

namespace onnxgrad::ir {

/// Recomputes an elementwise result of the forward pass if the backward pass keeps its large
/// operands anyway.
void recompute_activations(Schedule& schedule);

}  // namespace onnxgrad::ir
