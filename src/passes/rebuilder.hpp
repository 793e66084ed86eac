// For passes that append new versions of some of a graph's nodes. The old ones then die.
#pragma once

#include "graph/builders.hpp"

namespace onnxgrad::ir {

class Rebuilder {
 public:
  explicit Rebuilder(Graph& graph)
      : graph_(graph), origin_(graph.origin), phase_(graph.phase), made_(graph.value_count()) {}
  ~Rebuilder() {
    graph_.origin = origin_;
    graph_.phase = phase_;
  }
  Rebuilder(const Rebuilder&) = delete;
  Rebuilder& operator=(const Rebuilder&) = delete;

  /// The new version of a value that the graph had at first, or else that value.
  Value latest(ValueId id) const { return made_[id] ? made_[id] : Value(graph_, id); }
  bool has_new_operand(const Node& node) const {
    return std::ranges::any_of(node.inputs, [&](ValueId id) { return bool(made_[id]); });
  }
  /// The nodes that are added from now on get the origin and phase of `node`.
  void work_for(const Node& node) {
    graph_.origin = node.origin;
    graph_.phase = node.phase;
  }
  /// Adds the new version of `node`, as the primitive `op`.
  void rebuild(const Node& node, Op op, const Values& operands, const std::vector<Type>& types) {
    const Value first = op == Op::Reshape     ? reshape(operands[0], types[0].shape)
                        : op == Op::Broadcast ? broadcast_to(operands[0], types[0].shape)
                                              : graph_.add(op, operands, types, node.attributes);
    made_[node.first_result] = first;
    for (int i = 1; i < std::ssize(types); ++i) made_[node.first_result + i] = first.sibling(i);
  }

 private:
  Graph& graph_;
  std::shared_ptr<const std::string> origin_;
  Phase phase_;
  Values made_;
};

}  // namespace onnxgrad::ir
