// Attention's primitive and its definition.
#include "graph/builders/attention.hpp"

#include "graph/builders.hpp"

namespace onnxgrad::ir {
namespace {

Value probabilities(const Values& x, const Scoring& scoring) {
  const Value scores =
      matmul(x[Query], transpose_matrix(x[Key]), wide(x[Key].dtype())) * scoring.scale;
  const Value masked = select(x[Visible], scores, scoring.fill) + widen(x[Bias]);
  return scoring.zero_if_undefined ? softmax_or_zeros(masked) : softmax(masked, -1);
}

Value dropped(const Values& x, Value probabilities) {
  if (uniform_value(x[Ratio]) == 0) return probabilities;
  const Value kept = random_uniform(x[RandomKey], probabilities.shape()) >= x[Ratio];
  return select(kept, probabilities * cast(1 / (1 - x[Ratio]), probabilities.dtype()), 0);
}

}  // namespace

Value attention(const AttentionInputs& inputs) {
  Graph& graph = inputs.query.graph();
  const DType dtype = inputs.query.dtype();
  Shape shape = inputs.query.shape();
  shape.back() = inputs.key.size(-2);
  const auto given_or = [&](Value given, DType type, double number) {
    return given ? given : scalar(graph, type, number);
  };
  const Values operands{inputs.query,
                        inputs.key,
                        inputs.value,
                        broadcast_to(given_or(inputs.visible, DType::Bool, 1), shape),
                        broadcast_to(given_or(inputs.bias, dtype, 0), shape),
                        given_or(inputs.random_key, DType::Int64, 0),
                        given_or(inputs.ratio, DType::Float32, 0)};
  if (wide(dtype) != DType::Float32)
    return matmul(dropped(operands, probabilities(operands, inputs.scoring)), inputs.value);
  shape.back() = inputs.value.size(-1);
  Scoring scoring = inputs.scoring;
  scoring.may_drop = uniform_value(operands[Ratio]) != 0;
  scoring.is_plain = uniform_value(operands[Visible]) == 1 && uniform_value(operands[Bias]) == 0 &&
                     !scoring.may_drop;
  return graph.add(Op::Attention, operands, {{dtype, shape}}, scoring);
}

}  // namespace onnxgrad::ir
