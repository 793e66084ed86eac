// How much work a step is, for profiles.
#pragma once

#include "passes/schedule/schedule.hpp"

namespace onnxgrad::ir {

/// Multiplications and additions in its products, as their definitions count them.
double flops_of(const Launch& launch);
/// What it reads and writes, each element counted once.
double bytes_of(const Launch& launch);

}  // namespace onnxgrad::ir
