// Leaving out the rows that nothing reads, as a classifier reads one token of its last layer.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// Replaces `roots` by equal values, for which each slice is taken as early as the other readers
/// allow. What an effect depends on stays as it is.
void push_slices_down(const std::vector<Value*>& roots);

}  // namespace onnxgrad::ir
