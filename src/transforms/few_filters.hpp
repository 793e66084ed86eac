// Convolution whose results have too few channels to fill a vector.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// A pass of convolution on the operands `x`, as one whose result has more channels. Absent if that
/// would gain nothing.
Value with_fuller_vectors(const Node& pass, const Values& x);

}  // namespace onnxgrad::ir
