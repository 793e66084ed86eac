// Stochastic depth (Huang et al., 2016) drops whole branches while training. Exporters spell it as
// a random mask of zeros and ones, which no mode switches off.
#pragma once

#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

/// For a value's name, the nodes that make it in place of the file's.
using Replacements = std::map<std::string, std::vector<NodeProto>>;

/// Makes each such mask of the main graph its expectation: the share that is kept.
Replacements expected_masks(const GraphProto& graph);
/// Puts those in the graph, and removes the nodes that drew the masks.
void remove_stochastic_depth(GraphProto& graph);

}  // namespace onnxgrad::onnx
