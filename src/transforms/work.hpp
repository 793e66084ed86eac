// How much work a step is, for profiles.
#pragma once

#include "transforms/schedule.hpp"

namespace onnxgrad::ir {

/// Multiplications and additions in its products, as their definitions count them.
double flops_of(const Step& step);
/// What it reads and writes, each element counted once.
double bytes_of(const Step& step);

}  // namespace onnxgrad::ir
