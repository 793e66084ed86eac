// Dependency analysis on ONNX graphs (topological sort, reachability), and the rewrite of a model
// into inference mode.
#pragma once

#include <unordered_set>

#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

using Names = std::unordered_set<std::string_view>;

/// The node's inputs, and the outer-scope names that its subgraphs read.
std::vector<std::string_view> names_read(const NodeProto& node);

/// The names of the graph's outputs, inputs, initializers and other values, in that order.
std::vector<std::string> tensor_names(const GraphProto& graph);

/// Sorts the nodes topologically, in subgraphs too. Fails on a cycle or a name that is defined
/// twice.
void sort_nodes(GraphProto& graph);

/// The nodes that `names` depend on, in order. Every name that they read is added to `names`.
std::vector<const NodeProto*> nodes_needed(const GraphProto& graph, Names& names);

/// Parses "NAME[i]" into (NAME, i), if NAME is a graph input or output of sequence type.
std::optional<std::pair<std::string, size_t>> element_named(const GraphProto& graph,
                                                            const std::string& name);

/// A copy in which BatchNormalization uses its running statistics, and Dropout and stochastic depth
/// are off. It shares its tensors with `model`.
ModelProto inference_form(const ModelProto& model);

}  // namespace onnxgrad::onnx
