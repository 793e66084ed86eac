// Converts nodes to a later ONNX opset, for exports that need a higher one than the file has.
#pragma once

#include "onnx/io/node_writer.hpp"

namespace onnxgrad::onnx {

/// The lowest opset in which a node that onnxgrad generated is valid. `writer` supplies its types.
int64_t opset_needed(const NodeProto& node, const NodeWriter& writer);

/// Adds to `writer` the opset `to` equivalent of `node`, which is of opset `from`.
void add_converted(NodeProto node, int64_t from, int64_t to, NodeWriter& writer);

}  // namespace onnxgrad::onnx
