// What PyTorch's newer exporter notes about where nodes and tensors came from.
#pragma once

#include <set>

#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

std::optional<std::string> module_of(const NodeProto& node);

struct Declarations {
  std::set<std::string> parameters;
  std::set<std::string> constants;  // No parameters, and not folded from one.
  /// For a tensor, the parameter that it is, or all that it was folded from.
  std::map<std::string, std::set<std::string>> sources;
};
Declarations declarations_of(const GraphProto& graph);

/// The names by which patterns find input `index` of a node: the node's and its module's. That
/// exporter renames a Linear's weight, so for that also "MODULE.weight".
std::vector<std::string> names_as_read(const NodeProto& node, size_t index);

}  // namespace onnxgrad::onnx
