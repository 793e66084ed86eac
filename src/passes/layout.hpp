// Giving every value a buffer and an order in memory.
#pragma once

#include "graph/graph.hpp"
#include "passes/target.hpp"

namespace onnxgrad::ir {

/// One step for each node of a simplified graph that computes, and copies where a kernel needs
/// another order. Views become strides. All writes to state come last.
Schedule lay_out(const Graph& graph, const Target& target);

}  // namespace onnxgrad::ir
