// The last graph-to-graph step before layout.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// For each node, whether an effect or one of `roots` depends on it.
std::vector<bool> find_live(const Graph& graph, const Values& roots = {});

/// Copies the live nodes of `source` into the empty `target`. A coarse primitive that has no kernel
/// becomes its definition, whose parts then merge with equal ones in the backward pass.
void simplify(const Graph& source, Graph& target);

}  // namespace onnxgrad::ir
