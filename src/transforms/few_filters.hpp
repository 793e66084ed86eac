// Convolution whose results have too few channels to fill a vector.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// A pass of convolution on the operands `x`, with some neighbouring positions computed as one
/// that has all their channels. Absent if that would gain nothing.
Value with_neighbours_joined(const Node& pass, const Values& x);

}  // namespace onnxgrad::ir
