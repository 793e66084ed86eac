// Switches off stochastic depth (Huang et al., 2016), which drops whole residual branches during
// training. Exporters write it as a random mask of zeros and ones that has no inference mode, so
// evaluation and export must find the mask and replace it.
#pragma once

#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

/// Maps a value's name to the nodes that compute it in place of the original node.
using Replacements = std::map<std::string, std::vector<NodeProto>>;

/// Nodes that replace each such mask of the main graph by its expectation, the keep probability.
Replacements expected_masks(const GraphProto& graph);
/// Applies those replacements, and removes the random nodes that are left unused.
void remove_stochastic_depth(GraphProto& graph);

}  // namespace onnxgrad::onnx
