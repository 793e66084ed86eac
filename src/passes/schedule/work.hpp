// FLOP and byte counts of a launch, for profiles and for the cost model of rematerialization.
#pragma once

#include "passes/schedule/schedule.hpp"

namespace onnxgrad::ir {

/// Multiplications plus additions in the launch's matmuls and convolutions, as the direct algorithm
/// would need them. Elementwise work is not counted.
double flops_of(const Launch& launch);
/// The bytes that the launch reads and writes. A broadcast element counts once.
double bytes_of(const Launch& launch);

}  // namespace onnxgrad::ir
