// Packing, and unpacking both on the host and as graph operations.
#include "onnx/io/int4_packing.hpp"

#include <numeric>

#include "core/paging.hpp"
#include "graph/builders.hpp"
#include "onnx/lower/ops/quantized.hpp"

namespace onnxgrad::onnx {
namespace {

/// The code in the low or high half of each byte, for a `shift` of 1 or 1 / 16. Shifting and
/// masking are done in float arithmetic, which has the vector kernels.
ir::Value nibbles(ir::Value bytes, ir::Value shift, DType dtype) {
  const ir::Value shifted = ir::floor(ir::cast(bytes, DType::Float32) * shift);
  const double sign = dtype == DType::Int4 ? 8 : 0;
  return shifted - 16 * ir::floor((shifted + sign) * 0.0625);
}

}  // namespace

void pack_int4(TensorProto& proto) {
  constexpr int64_t kSmallest = 1 << 17;
  if (proto.dtype != DType::Int4 && proto.dtype != DType::UInt4) return;
  const int64_t half = proto.tensor.size() / 2;
  if (proto.tensor.size() < kSmallest || proto.tensor.size() % 2 != 0) return;
  const Tensor bytes = Pageable::zeros(DType::UInt8, {half}, {1});
  const auto* codes = proto.tensor.data<uint8_t>();
  auto* const packed = bytes.data<uint8_t>();
  for (int64_t i = 0; i < half; ++i) packed[i] = (codes[i] & 15) | codes[half + i] << 4;
  proto.packed_shape = proto.tensor.shape();
  proto.tensor = bytes;
}

Tensor unpacked(const TensorProto& proto) {
  if (!proto.packed_shape) return proto.tensor;
  Tensor codes(proto.dtype, *proto.packed_shape);
  const auto* const packed = proto.tensor.data<uint8_t>();
  auto* const elements = codes.data<uint8_t>();
  for (int64_t i = 0, half = proto.tensor.size(); i < half; ++i) {
    elements[i] = packed[i] & 15;
    elements[half + i] = packed[i] >> 4;
  }
  return codes;
}

ir::Value unpacked(ir::Graph& graph, const TensorProto& proto) {
  const ir::Value stored = graph.constant(proto.tensor);
  if (!proto.packed_shape) return stored;
  const ir::Value shifts = graph.constant(Tensor::from<float>({2, 1}, {1, 0.0625F}));
  const ir::Value codes =
      ir::reshape(nibbles(ir::broadcast_to(stored, {2, stored.size()}), shifts, proto.dtype),
                  *proto.packed_shape);
  return quantized(codes, codes, proto.dtype);
}

ir::Value unpacked_rows(const TensorProto& proto, ir::Value rows) {
  ir::Graph& graph = rows.graph();
  Shape shape = proto.packed_shape.value_or(Shape{1});
  // With an odd number of rows, the middle one lies in both halves. So this gathers runs of
  // elements, each of which lies in one row and in one half.
  const int64_t half = proto.tensor.size(), width = 2 * half / shape[0];
  const int64_t run = std::gcd(half, width), runs = half / run;
  const ir::Value index =
      ir::unsqueeze(rows, -1) * (width / run) + ir::count_up(graph, width / run);
  const ir::Value bytes =
      ir::gather(ir::reshape(graph.constant(proto.tensor), {runs, run}), index % runs, 0);
  const ir::Value shift =
      ir::select(ir::unsqueeze(index, -1) < runs, ir::scalar(graph, DType::Float32, 1), 0.0625);
  shape.insert(shape.erase(shape.begin()), rows.shape().begin(), rows.shape().end());
  return ir::reshape(nibbles(bytes, shift, proto.dtype), shape);
}

}  // namespace onnxgrad::onnx
