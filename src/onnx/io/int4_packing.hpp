// Large tensors of 4-bit integers, which are kept two to a byte. A byte has one element of each
// half of the tensor, so that unpacking walks long rows.
#pragma once

#include "graph/graph.hpp"
#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

/// Does nothing to any other tensor.
void pack_int4(TensorProto& proto);
/// The elements as the file has them, packed or not.
Tensor unpacked(const TensorProto& proto);
/// The same, computed at each run if they are packed.
ir::Value unpacked(ir::Graph& graph, const TensorProto& proto);

}  // namespace onnxgrad::onnx
