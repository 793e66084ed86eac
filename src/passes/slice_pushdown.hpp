// Slice push-down: moves slices towards the inputs, so that rows which nothing reads are never
// computed. For example, a classifier that reads one token computes only that token in its last
// layer, apart from the keys and values.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// Replaces `roots` by equal values, in which each slice is taken as early as the operand's other
/// readers allow. Nodes that an effect depends on are left as they are.
void push_slices_down(const std::vector<Value*>& roots);

}  // namespace onnxgrad::ir
