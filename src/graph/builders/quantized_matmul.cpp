// Interleaving a byte's codes would keep their unpacking from being vectorized. So in the
// definition W's rows hold the first code of every byte, then the second, and so on, and the other
// operand or the result is permuted to match.
#include "graph/builders/quantized_matmul.hpp"

#include "graph/builders.hpp"

namespace onnxgrad::ir {
namespace {

/// Transposes each row of `x`, as a matrix of `rows` rows.
Value interleaved(Value x, int64_t rows) {
  return join_axes(transpose_matrix(split_axis(x, 1, rows)), 1);
}

Value for_each_block(Value x) { return reshape(x, {x.size(0), 1, x.size(1), 1}); }

/// codes - zeros, as [N, codes in a byte, blocks, bytes in a block]. Shifting and masking are done
/// in float arithmetic, which has the vector kernels.
Value centered_codes(const QuantizedWeight& weight, const Quantization& form) {
  const int64_t fields = 8 / form.bits, columns = weight.codes.size(0);
  // The reshape keeps the cast after the broadcast. All of W is then one expression of the stored
  // bytes, which the backward pass recomputes.
  Value codes = cast(
      reshape(broadcast_to(unsqueeze(weight.codes, 1), {columns, fields, weight.codes.size(1)}),
              {columns, fields, weight.scales.size(1), form.block / fields}),
      DType::Float32);
  if (fields > 1) {
    const double span = 1 << form.bits;
    const Value field = count_up(codes.graph(), fields, DType::Float32, 2);
    const Value shifted = floor(codes * power_of_two(field * -form.bits));
    codes = shifted - span * floor(shifted * (1 / span));
  }
  return cast(codes, weight.zeros.dtype()) - for_each_block(weight.zeros);
}

}  // namespace

Value quantized_matmul(Value x, const QuantizedWeight& weight, const Quantization& form) {
  const int64_t columns =
      form.is_backward ? weight.scales.size(1) * form.block : weight.codes.size(0);
  if (x.size() == 0) return full(x.graph(), {x.dtype(), {x.size(0), columns}}, 0);
  if (wide(x.dtype()) != DType::Float32)
    return quantized_matmul_definition(x, weight, form, x.dtype());
  return x.graph().add(Op::QuantizedMatMul, {x, weight.codes, weight.scales, weight.zeros},
                       {{x.dtype(), {x.size(0), columns}}}, form);
}

Value quantized_matmul_definition(Value x, const QuantizedWeight& weight, const Quantization& form,
                                  DType dtype) {
  const Value matrix = join_axes(
      cast(centered_codes(weight, form) * for_each_block(weight.scales), x.dtype()), 1, 3);
  return form.is_backward
             ? interleaved(matmul(x, matrix, dtype), 8 / form.bits)
             : matmul(interleaved(x, weight.codes.size(1)), transpose_matrix(matrix), dtype);
}

std::pair<Value, Value> quantization_gradients(Value gradient, const QuantizedWeight& weight,
                                               const Quantization& form) {
  const Value codes = centered_codes(weight, form);
  const Value each =
      reshape(interleaved(cast(gradient, codes.dtype()), weight.codes.size(1)), codes.shape());
  const auto by_block = [&](Value x) { return reshape(sum(x, {1, 3}), weight.scales.shape()); };
  return {by_block(each * codes), -by_block(each) * weight.scales};
}

}  // namespace onnxgrad::ir
