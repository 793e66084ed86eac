// ONNX sequences and optionals, which exist only while a graph is built. An optional that has a
// value is represented by that value.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

inline Value list(Graph& graph, const Values& elements) {
  return graph.add(Op::List, elements, {Type{}}, true);
}
/// An empty optional.
inline Value nothing(Graph& graph) { return graph.add(Op::List, {}, {Type{}}, false); }

/// Whether `x` is a sequence or an empty optional.
inline bool is_list(Value x) { return x.node().op == Op::List; }
inline bool is_nothing(Value x) { return is_list(x) && !x.node().get<bool>(); }

/// The elements of a sequence. Empty for any other value.
inline Values elements_of(Value x) {
  Values all;
  for (int i = 0; is_list(x) && i < std::ssize(x.node().inputs); ++i) all.push_back(x.operand(i));
  return all;
}

}  // namespace onnxgrad::ir
