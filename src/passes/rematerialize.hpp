// Rematerialization (activation checkpointing): fits a schedule into less memory by evicting
// activations and running their forward launches again when they are needed. It works on the fused
// schedule, so recomputed values have the same bits.
#pragma once

#include "passes/schedule/schedule.hpp"

namespace onnxgrad::ir {

constexpr double kMostWork = 4;

/// Tries to keep the live temporaries within `budget` bytes, and exceeds it where nothing can be
/// evicted. Returns nothing if the result would take over `most_work` times the work.
std::optional<Schedule> rematerialize(const Schedule& schedule, size_t budget,
                                      double most_work = kMostWork);

}  // namespace onnxgrad::ir
