// QuantizeLinear, DequantizeLinear, and the quantized matmuls, convolutions and gather. All compute
// in floats, with straight-through gradients (see quantized.hpp).
#include <cmath>

#include "onnx/io/int4_packing.hpp"
#include "onnx/io/proto_builders.hpp"
#include "onnx/lower/node.hpp"
#include "onnx/lower/ops/quantized.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

Value real(Value x) { return unquantized(x, DType::Float32); }

/// Broadcasts a per-tensor, per-axis or blocked scale or zero point against `x`.
Value spread(Value given, Value x, int64_t axis, int64_t block = 0) {
  if (given.size() == 1) return reshape(given, {});
  const int own = normalize_axis(axis, x.rank());
  Shape shape(x.rank(), 1);
  shape[own] = x.size(own);
  if (block <= 0 && given.size() == x.size(own)) return reshape(given, shape);
  shape = x.shape();
  shape[own] = block > 0 ? ceil_div(shape[own], std::min(block, kMaxElements)) : -1;
  if (given.shape() != shape)
    fail("a scale or zero point of the shape {} does not fit axis {} of {}", given.shape(), axis,
         x.shape());
  return slice(repeat_each(given, own, std::min(block, x.size(own))), own, 0, x.size(own));
}

Value spread_input(Node& node, size_t index) {
  const int64_t axis = node.integer("axis", 1), block = node.integer("block_size", 0);
  return node.optional(index) ? spread(node.input(index), node.input(0), axis, block)
                              : scalar(node.graph(), DType::Float32, 0);
}

/// Computes saturate(round(steps) + zero_point), where `steps` is x / scale. The gradient passes
/// straight through, except where it saturates.
Value to_integers(Value steps, Value zero_point, DType dtype) {
  if (!is_integer(dtype)) fail("it makes integers, and cannot make {}", dtype);
  const auto [lowest, highest] = integer_range(dtype);
  const Value zero = cast(zero_point, steps.dtype());
  const Value whole = clamp(select(is_nan(steps), 0, round(steps)) + zero, lowest, highest);
  return quantized(whole, clamp(steps + zero, lowest - 0.5, highest + 0.5), dtype);
}

Value quantize(Node& node) {
  const Value scale = spread_input(node, 1), zero = spread_input(node, 2);
  const DType dtype = node.dtype("output_dtype", node.optional(2) ? zero.dtype() : DType::UInt8);
  const bool is_half = size_of(scale.dtype()) == 2 && scale.dtype() == node.input(0).dtype();
  const DType precision = node.dtype(
      "precision", is_half || scale.dtype() == DType::Float64 ? scale.dtype() : DType::Float32);
  const auto rounded = [&](Value x) { return widen(cast(x, precision)); };
  const Value steps = rounded(rounded(node.input(0)) / rounded(scale));
  const bool saturates = node.flag("saturate", true);
  if (!is_float(dtype)) return to_integers(steps, zero, dtype);
  const Value shifted = steps + cast(zero, steps.dtype());
  return saturates ? saturating_cast(shifted, dtype) : cast(shifted, dtype);
}

Value dequantize(Node& node) {
  const Value scale = spread_input(node, 1);
  const DType dtype =
      node.dtype("output_dtype", is_compact(scale.dtype()) ? DType::Float32 : scale.dtype());
  const auto exact = [&](Value x) { return unquantized(x, wide(dtype)); };
  return cast((exact(node.input(0)) - exact(spread_input(node, 2))) * exact(scale), dtype);
}

Values quantize_dynamically(Node& node) {
  const Value x = widen(node.input(0));
  const auto extreme = [&](Combiner combiner) {
    return reshape(reduce(combiner, flat(x), {0}), {});
  };
  const Value low = minimum(extreme(Combiner::Min), 0), high = maximum(extreme(Combiner::Max), 0);
  const Value scale = select(equal(high, low), 1, (high - low) / 255);
  const Value zero = cast(round(clamp(-low / scale, 0, 255)), DType::UInt8);
  return {to_integers(x / scale, zero, DType::UInt8), scale, zero};
}

/// The exact matmul or convolution, as float64, of floats that hold integers of magnitude up to
/// 255. `depth` is K. If a sum of K terms could exceed 2^24, where float32 stops being exact, `b`
/// is split into smaller digits that are multiplied separately.
template <class Multiply>
Value exact_product(Value a, Value b, int64_t depth, const Multiply& multiply) {
  const double largest =
      std::floor(0x1p24 / 255 / static_cast<double>(std::max<int64_t>(depth, 1)));
  if (largest < 2) return multiply(cast(a, DType::Float64), cast(b, DType::Float64));
  const double base = std::exp2(std::floor(std::log2(largest)));
  Value total = scalar(a.graph(), DType::Float64, 0);
  double place = 1;
  for (; 256 / place > base; place *= base) {
    const Value rest = floor(b / base);
    total = total + cast(multiply(a, b - rest * base), DType::Float64) * place;
    b = rest;
  }
  return total + cast(multiply(a, b), DType::Float64) * place;
}

/// Makes the per-row scales or zero points of A[M, K] a column, [M, 1].
Value by_rows(Value given) {
  return given.rank() == 1 && given.size() > 1 ? unsqueeze(given, 1) : given;
}

/// The input indices of A, B and their zero points.
struct Places {
  size_t a, a_zero, b, b_zero;
};

/// (A - a_zero) (B - b_zero), as float64.
Value centered_matmul(Node& node, const Places& at) {
  const Value a = node.optional(at.a_zero)
                      ? real(node.input(at.a)) - by_rows(real(node.input(at.a_zero)))
                      : real(node.input(at.a));
  const Value b = node.optional(at.b_zero) ? real(node.input(at.b)) - real(node.input(at.b_zero))
                                           : real(node.input(at.b));
  const auto multiply = [](Value x, Value y) { return matmul(x, y); };
  return is_float(node.input(at.a).dtype()) || is_float(node.input(at.b).dtype())
             ? cast(multiply(a, b), DType::Float64)
             : exact_product(a, b, a.size(-1), multiply);
}

Value centered_conv(Node& node, const Places& at) {
  const auto centered = [&](size_t index, size_t zero) {
    const Value x = real(node.input(index));
    return node.optional(zero) ? x - spread(real(node.input(zero)), x, 0) : x;
  };
  NodeAttributes attributes = attributes_of(node.proto());
  for (const auto& entry : attributes) node.attribute(entry.first);
  attributes["__algorithm"] = std::string("direct");
  NodeProto inner = make_node("Conv", {"x", "w"}, {"y"}, attributes);
  const Value weight = centered(at.b, at.b_zero);
  return exact_product(centered(at.a, at.a_zero), weight,
                       weight.size() / std::max<int64_t>(weight.size(0), 1), [&](Value x, Value w) {
                         return node.lowering().lower_inner(inner, {x, w})[0];
                       });
}

Value as_int32(Value product) { return quantized(product, product, DType::Int32); }

Value requantized(Node& node, Value product, Value scale) {
  const Value steps = product * cast(scale / real(node.input(6)), product.dtype());
  const Value zero = node.input(7);
  return is_float(zero.dtype()) ? saturating_cast(steps + cast(zero, steps.dtype()), zero.dtype())
                                : to_integers(steps, zero, zero.dtype());
}

Value qlinear_matmul(Node& node) {
  return requantized(node, centered_matmul(node, {0, 2, 3, 5}),
                     by_rows(real(node.input(1))) * real(node.input(4)));
}

Value qlinear_conv(Node& node) {
  Value product = centered_conv(node, {0, 2, 3, 5});
  if (node.optional(8))
    product = product + spread(cast(node.input(8), product.dtype()), product, 1);
  return requantized(node, product, real(node.input(1)) * spread(real(node.input(4)), product, 1));
}

/// Unpacks the `bits`-wide fields of each byte along a new last axis, lowest first.
Value fields_of(Value bytes, int64_t bits) {
  return (unsqueeze(bytes, -1) >> count_up(bytes.graph(), 8 / bits, DType::UInt8) * bits) &
         ((1 << bits) - 1);
}

/// GGUF's formats with one scale, and perhaps an offset, for each 32 elements.
Value dequantize_packed(Node& node) {
  const std::vector<std::string> formats{"gguf:q4_0", "gguf:q4_1", "gguf:q5_0",
                                         "gguf:q5_1", "gguf:q8_0", "gguf:q8_1"};
  const std::string format = node.text("format", "");
  if (!contains(formats, format))
    fail("the format \"{}\" is not supported: only {} are", format, quoted_list(formats));
  const int bits = format[6] - '0';
  const int64_t header = format[8] == '1' ? 4 : 2, block = header + 4 * bits;
  const Shape shape = node.integers("shape").value_or(Integers());
  check_shape(shape);
  if (shape.empty() || shape.back() % 32 != 0)
    fail("the shape {} does not end in whole blocks of 32", shape);
  const int64_t count = element_count(shape) / 32;
  const Value blocks = reshape(node.shaped(0, {count * block}), {count, block});
  const auto half_at = [&](int64_t offset) {
    const auto byte = [&](int64_t i) {
      return cast(slice(blocks, 1, offset + i, 1), DType::UInt16);
    };
    return real(bit_cast(byte(0) | byte(1) << 8, DType::Float16));
  };
  Value codes =
      bits == 8
          ? real(cast(slice(blocks, 1, header, 32), DType::Int8))
          : real(join_axes(transpose_matrix(fields_of(slice(blocks, 1, block - 16, 16), 4)), 1));
  if (bits == 5) codes = codes + 16 * real(join_axes(fields_of(slice(blocks, 1, header, 4), 1), 1));
  if (bits < 8 && header == 2) codes = codes - (1 << (bits - 1));
  const Value y = bits < 8 && header == 4 ? half_at(0) * codes + half_at(2) : half_at(0) * codes;
  return cast(reshape(y, shape), node.dtype("output_dtype", DType::Float32));
}

/// MatMulNBits: y = x W^T + bias, where W[N, K] is dequantized from 2-, 4- or 8-bit codes with a
/// scale and a zero point for each block along K.
Value matmul_nbits(Node& node) {
  const Value x = node.input(0);
  const int64_t depth = node.integer("K"), columns = node.integer("N");
  const int64_t bits = node.integer("bits", 4), block = node.integer("block_size");
  node.attribute("accuracy_level");  // It only permits lower precision.
  check_shape({depth, columns, block});
  if (!contains(std::array{2, 4, 8}, bits) || block < 8 || columns == 0)
    fail("{} bits in blocks of {} are not supported", bits, block);
  if (node.optional(4)) fail("g_idx is not supported");
  const int64_t blocks = ceil_div(depth, block);
  const int64_t fields = 8 / bits;
  if (node.input(1).dtype() != DType::UInt8 || block % fields != 0 || x.size(-1) != depth)
    fail("the codes must be uint8 in blocks of whole bytes, and the input's last axis must be K");
  const Shape each_block{columns, blocks};
  const Value scales = reshape(widen(node.input(2)), each_block);
  Value zeros = full_like(scales, 1 << (bits - 1));
  if (const Value given = node.optional(3)) {
    zeros = is_float(given.dtype())
                ? given
                : slice(split_axis(flat(fields_of(given, bits)), 0, columns), 1, 0, blocks);
    zeros = reshape(cast(real(zeros), scales.dtype()), each_block);
  }
  Shape shape = x.shape();
  shape.pop_back();
  const Value rows =
      reshape(pad_axis(x, -1, 0, blocks * block - depth), {element_count(shape), blocks * block});
  shape.push_back(columns);
  const Value codes = reshape(node.input(1), {columns, blocks * block / fields});
  const Value y = reshape(quantized_matmul(rows, {codes, scales, zeros}, {bits, block}), shape);
  return node.optional(5) ? y + node.shaped(5, {columns}) : y;
}

/// MatMulBnb4: y = x W^T, with W[N, K] in one of bitsandbytes' formats. Each 4-bit code, the high
/// one of a byte first, picks one of 16 levels, which the largest magnitude of its block scales.
Value matmul_bnb4(Node& node) {
  // FP4 has a sign bit and eight magnitudes. NF4 has quantiles of the normal distribution (Dettmers
  // et al., "QLoRA: Efficient Finetuning of Quantized LLMs", 2023).
  constexpr std::array<double, 8> kFp4{0, 1. / 192, 2. / 3, 1, 1. / 3, 1. / 2, 1. / 6, 1. / 4};
  constexpr std::array<double, 16> kNf4{-1,           -0.696192801, -0.525073051, -0.394917488,
                                        -0.284441382, -0.184773430, -0.091050036, 0,
                                        0.079580300,  0.160930201,  0.246112302,  0.337915242,
                                        0.440709829,  0.562617004,  0.722956836,  1};
  const Value x = node.input(0);
  const int64_t depth = node.integer("K"), columns = node.integer("N");
  const int64_t block = node.integer("block_size"), format = node.integer("quant_type");
  node.attribute("training_mode");  // It only tells ONNX Runtime not to cache W.
  check_shape({depth, columns, block});
  if (block < 2 || block % 2 != 0 || (format != 0 && format != 1))
    fail("quant_type {} in blocks of {} is not supported", format, block);
  const int64_t size = depth * columns, blocks = ceil_div(size, block);
  const Value given = reshape(node.input(1), {ceil_div(size, int64_t{2})});
  if (given.dtype() != DType::UInt8) fail("the codes must be uint8, but are {}", given.dtype());
  const Value bytes = pad_axis(given, 0, 0, blocks * block / 2 - given.size());
  const Value shifts = node.graph().constant(Tensor::from<uint8_t>({2}, {4, 0}));
  const Value codes = reshape(real((unsqueeze(bytes, 1) >> shifts) & 15), {blocks, block});
  const Value scales = reshape(widen(node.input(2)), {blocks, 1});
  // Selects, unlike a gather, make one expression, which the backward pass recomputes in place of
  // keeping W. Each half of the levels is scaled apart, to stay short enough to be inlined.
  const auto half_from = [&](int first) {
    const auto level = [&](int i) {
      return format == 1 ? kNf4[i] : i < 8 ? kFp4[i] : -kFp4[i - 8];
    };
    Value picked = full_like(codes, level(first));
    for (int i = first + 1; i < first + 8; ++i) picked = select(codes < i, picked, level(i));
    return cast(cast(picked, scales.dtype()) * scales, x.dtype());
  };
  const Value all = flat(select(codes < 8, half_from(0), half_from(8)));
  const Value weight = reshape(slice(all, 0, 0, size), {columns, depth});
  return matmul(x, node.flag("transB", true) ? transpose_matrix(weight) : weight);
}

/// GatherBlockQuantized: a Gather from a table with a scale and a zero point for each block along
/// one axis. Only the gathered rows are unpacked. An index out of range gives zeros.
Value gather_block_quantized(Node& node) {
  const Value table = node.input(0), given = node.input(1);
  const int axis = node.axis("gather_axis", 0, table.rank());
  const int blocked = node.axis("quantize_axis", 1, table.rank());
  const int64_t bits = node.integer("bits", 4), rows = table.size(axis);
  // A uint8 table holds several codes in each byte, along its last axis.
  const bool is_bytes = table.dtype() == DType::UInt8;
  if (is_bytes
          ? !contains(std::array{2, 4, 8}, bits) || axis == blocked || blocked + 1 != table.rank()
          : !is_compact(table.dtype()))
    fail("a table of {} with {} bits, in blocks along axis {}, is not supported", table.dtype(),
         bits, blocked);
  if (!is_integer(given.dtype())) fail("indices must be integers, but are {}", given.dtype());
  Shape shape = table.shape();  // Of the scales.
  const int64_t length = shape[blocked] * (is_bytes ? 8 / bits : 1);
  int64_t block = node.integer("block_size", 128);
  if (block < 0 || table.size() == 0) fail("the table is empty, or block_size is negative");
  block = block == 0 ? length : std::min(block, length);
  shape[blocked] = ceil_div(length, block);

  const Value index = cast(given, DType::Int64);
  const Value counted = select(index < 0, index + rows, index), row = clamp(counted, 0, rows - 1);
  const auto codes_of = [&](Value x) {
    return real(is_bytes ? join_axes(fields_of(x, bits), -2) : x);
  };
  const TensorProto* packed = axis == 0 ? node.packed(0) : nullptr;
  const Value codes =
      packed != nullptr ? unpacked_rows(*packed, row) : codes_of(gather(table, row, axis));
  const auto blocks_of = [&](Value x) {
    return gather(x, axis == blocked ? row / block : row, axis);
  };
  const int moved = blocked > axis ? blocked + index.rank() - 1 : blocked;
  const auto for_each_code = [&](Value x) {
    return axis == blocked ? x : spread(x, codes, moved, block);
  };
  Value zero = scalar(node.graph(), DType::Float32, is_bytes ? 1 << (bits - 1) : 0);
  if (node.optional(3)) {
    Shape stored = shape;
    if (is_bytes) stored[blocked] = ceil_div(shape[blocked], 8 / bits);
    if (node.shaped(3, stored).dtype() != table.dtype())
      fail("the zero points must have the table's type");
    zero = codes_of(blocks_of(node.input(3)));
    zero = for_each_code(is_bytes ? slice(zero, -1, 0, shape[blocked]) : zero);
  }
  const Value scales = for_each_code(widen(blocks_of(broadcast_to(node.input(2), shape))));
  Shape each_row = index.shape();
  each_row.resize(codes.rank() - axis, 1);
  return cast(select(reshape(equal(row, counted), each_row),
                     cast(codes - zero, scales.dtype()) * scales, 0),
              node.input(2).dtype());
}

}  // namespace

void add_quantization(Registry& registry) {
  for (const std::string domain : {"", "com.microsoft."}) {
    registry.add(domain + "QuantizeLinear", "ds", quantize).takes_compact = true;
    registry.add(domain + "DequantizeLinear", "ds", dequantize).takes_compact = true;
  }
  registry.add("DynamicQuantizeLinear", "d", quantize_dynamically);
  registry.add("DequantizePacked", "s", dequantize_packed);
  registry.add("MatMulInteger", "dds", [](Node& node) {
    return as_int32(centered_matmul(node, {0, 2, 1, 3}));
  });
  registry.add("ConvInteger", "dds", [](Node& node) {
    return as_int32(centered_conv(node, {0, 2, 1, 3}));
  });
  registry.add("QLinearMatMul", "dssds", qlinear_matmul).takes_compact = true;
  registry.add("QLinearConv", "dssds", qlinear_conv);
  registry.add("com.microsoft.MatMulNBits", "dssssw", matmul_nbits);
  registry.add("com.microsoft.MatMulBnb4", "ds", matmul_bnb4);
  registry.add("com.microsoft.GatherBlockQuantized", "s", gather_block_quantized).takes_compact =
      true;
}

}  // namespace onnxgrad::onnx
