// The graph verifier, which catches bugs in builders and passes.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// Raises if a node's operands and results break its primitive's rules.
void verify(const Graph& graph);

}  // namespace onnxgrad::ir
