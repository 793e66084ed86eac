// What PyTorch's newer exporter notes about where nodes and tensors came from.
#pragma once

#include <set>

#include "onnx/proto.hpp"

namespace onnxgrad::onnx {

std::optional<std::string> module_of(const NodeProto& node);

/// The tensors that were no parameters, and were not folded from one.
std::set<std::string> noted_as_constant(const GraphProto& graph);

/// The names by which patterns find input `index` of a node: the node's and its module's. That
/// exporter renames a Linear's weight, so for that also "MODULE.weight".
std::vector<std::string> names_as_read(const NodeProto& node, size_t index);

}  // namespace onnxgrad::onnx
