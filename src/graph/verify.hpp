// Finding and showing faults of the compiler itself.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// One line, such as `%3 = Add(%1, %2): float32 [2, 3]`.
std::string to_string(const Node& node);

/// Raises if a node's operands and results break its primitive's rules.
void verify(const Graph& graph);

}  // namespace onnxgrad::ir
