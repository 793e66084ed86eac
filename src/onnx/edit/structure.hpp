// How the nodes of a file depend on one another.
#pragma once

#include <unordered_set>

#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

using Names = std::unordered_set<std::string_view>;

/// Its inputs, and all that its subgraphs read.
std::vector<std::string_view> names_read(const NodeProto& node);

/// Of the graph's outputs, inputs, initializers and other values, in that order.
std::vector<std::string> tensor_names(const GraphProto& graph);

/// Puts each node after those that it reads from, and refuses cycles and names given twice.
void sort_nodes(GraphProto& graph);

/// The nodes that `names` depend on, in order. Every name that they read is added to `names`.
std::vector<const NodeProto*> nodes_needed(const GraphProto& graph, Names& names);

/// The graph's input or output, and the position in it, if `name` is an element of a sequence.
std::optional<std::pair<std::string, size_t>> element_named(const GraphProto& graph,
                                                            const std::string& name);

/// A copy that runs BatchNormalization on its running statistics, and never drops. It shares the
/// tensors.
ModelProto inference_form(const ModelProto& model);

}  // namespace onnxgrad::onnx
