// Dead code elimination, and the expansion of coarse primitives into their definitions.
#pragma once

#include "graph/graph.hpp"
#include "passes/target.hpp"

namespace onnxgrad::ir {

/// For each node, whether an effect or one of `roots` depends on it. A root may be absent.
std::vector<bool> find_live(const Graph& graph, const Values& roots = {});

/// Builds other values for a node's results from its copied operands, or none to keep the node.
using Rewrite = std::function<Values(const Node&, const Values& operands)>;
/// A copy of the live nodes of `source`, each of which `rewrite` may replace.
std::unique_ptr<Graph> rewritten(const Graph& source, const Rewrite& rewrite);

/// A primitive that has no kernel for its types becomes its definition, whose parts then merge with
/// equal ones in the backward pass.
std::unique_ptr<Graph> simplify(const Graph& source, const Target& target);

}  // namespace onnxgrad::ir
