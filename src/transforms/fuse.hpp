// Joining steps, so that values stay in cache or never reach memory.
#pragma once

#include "transforms/prologues.hpp"

namespace onnxgrad::ir {

/// First, an elementwise value with one reader moves into it, and a cheap one is recomputed by each
/// of its readers. Then what remains joins the step that makes or also reads its operands.
void fuse(Schedule& schedule, const TakesPrologue& takes_prologue);

}  // namespace onnxgrad::ir
