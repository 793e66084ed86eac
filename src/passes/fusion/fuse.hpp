// Operator fusion: passes that join launches, so that values stay in cache or never reach memory.
#pragma once

#include "passes/target.hpp"

namespace onnxgrad::ir {

/// Moves each overflow count into the launch that produces its operand, so that the operand need
/// not be stored just to be counted.
void attach_overflow_counts(Schedule& schedule);

/// Fuses a Gather into its readers, which then load the rows of an embedding table in place.
void inline_gathers(Schedule& schedule);

/// Producer-consumer fusion. An elementwise value with one reader moves into that reader, and a
/// cheap one is recomputed by each of its readers. Either way it is never stored.
void inline_values(Schedule& schedule, const Target& target);

/// Epilogue and sibling fusion. Each expression that remains joins an earlier launch of the same
/// size that makes, or also reads, one of its operands.
void merge_launches(Schedule& schedule, const Target& target);

/// Dead store elimination. After merging, a value's only readers may be in the launch that computes
/// it, where they take it from a register.
void drop_unread_stores(Schedule& schedule);

}  // namespace onnxgrad::ir
