// Layout assignment: turns a graph into a schedule, by giving every value a buffer and strides. An
// "order" is a permutation of a value's axes, from the outermost in memory to the innermost.
#pragma once

#include "graph/graph.hpp"
#include "passes/target.hpp"

namespace onnxgrad::ir {

/// Emits a launch for each computing node of a simplified graph, and a copy wherever a kernel needs
/// another order. View nodes become strides. All writes to state come last.
Schedule lay_out(const Graph& graph, const Target& target);

}  // namespace onnxgrad::ir
