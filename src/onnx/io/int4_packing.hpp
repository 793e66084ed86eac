// Int4 packing: large 4-bit integer tensors are kept in memory two elements to a byte. Unlike in
// the file, byte i holds element i in its low bits and element i + size / 2 in its high bits, so
// that unpacking runs over long contiguous rows.
#pragma once

#include "graph/graph.hpp"
#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

/// Packs an int4 or uint4 tensor of even size and at least 2^17 elements. Others are left alone.
void pack_int4(TensorProto& proto);
/// The tensor in its logical shape and type, whether or not it is packed.
Tensor unpacked(const TensorProto& proto);
/// The same as a graph value. A packed tensor is unpacked each time the program runs.
ir::Value unpacked(ir::Graph& graph, const TensorProto& proto);
/// Gathers along the first axis of a packed tensor, and unpacks only those rows, as float32. `rows`
/// are int64 and within range.
ir::Value unpacked_rows(const TensorProto& proto, ir::Value rows);

}  // namespace onnxgrad::onnx
