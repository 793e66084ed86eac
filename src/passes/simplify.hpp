// Dead code elimination, and the expansion of coarse primitives into simpler ones (their
// "definitions"). Also the graph-copying helper that other rewrites build on.
#pragma once

#include "graph/graph.hpp"
#include "passes/target.hpp"

namespace onnxgrad::ir {

/// For each node, whether an effect or one of `roots` depends on it. A root may be absent.
std::vector<bool> find_live(const Graph& graph, const Values& roots = {});

/// Given a node and its operands in the new graph, returns replacements for its results, or an
/// empty list to keep the node.
using Rewrite = std::function<Values(const Node&, const Values& operands)>;
/// A copy of the live nodes of `source`, each of which `rewrite` may replace.
std::unique_ptr<Graph> rewritten(const Graph& source, const Rewrite& rewrite);

/// Drops dead nodes, and expands each primitive that has no kernel for its types. Common
/// subexpressions between the expansion and the backward pass are then merged.
std::unique_ptr<Graph> simplify(const Graph& source, const Target& target);

}  // namespace onnxgrad::ir
