// Fixing where each temporary lies in the arena.
#pragma once

#include "passes/schedule/schedule.hpp"

namespace onnxgrad {

struct MemoryPlan {
  std::vector<std::pair<int, size_t>> buffers;  // Each temporary in use, and its offset.
  std::vector<size_t> scratch;                  // For each step, the offset of its scratch.
  std::vector<size_t> held;                     // For each step, the bytes in use.
  size_t bytes = 0;
};

/// Buffers share memory if their lifetimes do not overlap. With `in_place`, a step also writes over
/// an operand that dies there, if it has read each element by the time it writes that element.
/// Memory is not used again until `slack` bytes more have been freed, or a small plan's own size.
MemoryPlan plan_memory(const ir::Schedule& schedule, const std::vector<size_t>& scratch_bytes,
                       bool in_place, size_t slack);

}  // namespace onnxgrad
