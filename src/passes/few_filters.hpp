// Convolution kernels vectorise over the channels of their result. Where that has too few to fill a
// vector, as in the last layer of a U-Net, this pass finds something else to put in the lanes.
#pragma once

#include "graph/graph.hpp"
#include "passes/target.hpp"

namespace onnxgrad::ir {

/// Null if the graph has no such convolution.
std::unique_ptr<Graph> widen_few_filters(const Graph& graph, const Target& target);

}  // namespace onnxgrad::ir
