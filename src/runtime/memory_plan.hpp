// Static memory planning: gives each temporary and each launch's scratch a fixed arena offset.
#pragma once

#include "passes/schedule/schedule.hpp"

namespace onnxgrad {

struct MemoryPlan {
  std::vector<std::pair<int, size_t>> buffers;  // Each temporary in use, and its offset.
  std::vector<size_t> scratch;                  // For each launch, the offset of its scratch.
  std::vector<size_t> held;                     // For each launch, the bytes in use.
  size_t bytes = 0;
};

/// Buffers share memory if their lifetimes do not overlap. With `in_place`, a launch also
/// overwrites an operand that dies there, if it has read each element by the time it writes that
/// element. `slack` delays reuse, so that a GPU's launches need not wait for one another: a block
/// is not reused until that many more bytes have been freed. A small plan uses its own peak size
/// instead.
MemoryPlan plan_memory(const ir::Schedule& schedule, const std::vector<size_t>& scratch_bytes,
                       bool in_place, size_t slack);

}  // namespace onnxgrad
