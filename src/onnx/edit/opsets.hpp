// What changes from one version of the standard operators to another.
#pragma once

#include "onnx/io/node_writer.hpp"

namespace onnxgrad::onnx {

/// The first version in which a node that we write is valid. `writer` knows its types.
int64_t opset_needed(const NodeProto& node, const NodeWriter& writer);

/// Adds to `writer` what does in version `to` what `node` does in version `from`.
void add_converted(NodeProto node, int64_t from, int64_t to, NodeWriter& writer);

}  // namespace onnxgrad::onnx
