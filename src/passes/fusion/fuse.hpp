// Operator fusion: the passes that join steps, so that values stay in cache or never reach memory.
#pragma once

#include "passes/target.hpp"

namespace onnxgrad::ir {

/// A count of overflows moves into the step that makes its operand, so that it is no reason to
/// store that operand.
void attach_overflow_counts(Schedule& schedule);

/// Expressions read the rows of an embedding table where they lie, in place of a Gather's copy.
void inline_gathers(Schedule& schedule);

/// Producer-consumer fusion. An elementwise value with one reader moves into that reader, and a
/// cheap one is recomputed by each of its readers. Either way it is never stored.
void inline_values(Schedule& schedule, const Target& target);

/// Epilogue and sibling fusion. Each expression that remains joins an earlier step of the same size
/// that makes, or also reads, one of its operands.
void merge_launches(Schedule& schedule, const Target& target);

/// After merging, a value may be read only from registers, within the step that stores it.
void drop_unread_stores(Schedule& schedule);

}  // namespace onnxgrad::ir
