// Packing, and unpacking both on the host and as graph operations.
#include "onnx/io/int4_packing.hpp"

#include "graph/builders.hpp"
#include "onnx/lower/ops/quantized.hpp"

namespace onnxgrad::onnx {

void pack_int4(TensorProto& proto) {
  constexpr int64_t kSmallest = 1 << 17;
  if (proto.dtype != DType::Int4 && proto.dtype != DType::UInt4) return;
  const int64_t half = proto.tensor.size() / 2;
  if (proto.tensor.size() < kSmallest || proto.tensor.size() % 2 != 0) return;
  const Tensor bytes(DType::UInt8, {half});
  const auto* codes = proto.tensor.data<uint8_t>();
  for (int64_t i = 0; i < half; ++i)
    bytes.data<uint8_t>()[i] = (codes[i] & 15) | codes[half + i] << 4;
  proto.packed_shape = proto.tensor.shape();
  proto.tensor = bytes;
}

Tensor unpacked(const TensorProto& proto) {
  if (!proto.packed_shape) return proto.tensor;
  Tensor codes(proto.dtype, *proto.packed_shape);
  for (int64_t i = 0, half = proto.tensor.size(); i < half; ++i) {
    codes.data<uint8_t>()[i] = proto.tensor.data<uint8_t>()[i] & 15;
    codes.data<uint8_t>()[half + i] = proto.tensor.data<uint8_t>()[i] >> 4;
  }
  return codes;
}

ir::Value unpacked(ir::Graph& graph, const TensorProto& proto) {
  const ir::Value stored = graph.constant(proto.tensor);
  if (!proto.packed_shape) return stored;
  // Shift and mask in float arithmetic, which has the vector kernels. Row 0 of `shifted` is the
  // byte and row 1 is byte >> 4. Both are then reduced modulo 16, into [-8, 7] if signed.
  const ir::Value shifts = graph.constant(Tensor::from<float>({2, 1}, {1, 0.0625F}));
  const ir::Value shifted =
      ir::floor(ir::cast(ir::broadcast_to(stored, {2, stored.size()}), DType::Float32) * shifts);
  const double sign = proto.dtype == DType::Int4 ? 8 : 0;
  const ir::Value codes =
      ir::reshape(shifted - 16 * ir::floor((shifted + sign) * 0.0625), *proto.packed_shape);
  return quantized(codes, codes, proto.dtype);
}

}  // namespace onnxgrad::onnx
