// Reads the metadata that PyTorch's dynamo exporter attaches to a model: the module that each node
// came from, and which tensors were parameters. The parameter rules and name patterns use it.
#pragma once

#include <set>

#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

/// The path of the node's PyTorch module, such as "encoder.norm", if the file records it.
std::optional<std::string> module_of(const NodeProto& node);

struct Declarations {
  std::set<std::string> parameters;
  std::set<std::string> constants;  // Neither a parameter nor constant-folded from one.
  /// For each tensor, the PyTorch parameter that it is, or those that it was constant-folded from.
  std::map<std::string, std::set<std::string>> sources;
};
Declarations declarations_of(const GraphProto& graph);

/// The extra names that glob patterns may match for input `index` of a node: the node's and its
/// module's. The exporter renames a Linear's weight, so that input also gets "MODULE.weight".
std::vector<std::string> names_as_read(const NodeProto& node, size_t index);

}  // namespace onnxgrad::onnx
