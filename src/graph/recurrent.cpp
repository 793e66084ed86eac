// The LSTM recurrence, and its definition step by step.
#include "graph/recurrent.hpp"

#include "graph/dense.hpp"
#include "graph/elementwise.hpp"
#include "graph/views.hpp"

namespace onnxgrad::ir {
namespace {

LstmResult lstm_definition(Value gates, Value recurrence, Value hidden, Value cell) {
  const int64_t size = hidden.size(1);
  Values all;
  for (int64_t step = 0; step < gates.size(0); ++step) {
    const Value total = pick(gates, 0, step) + matmul(hidden, transpose_matrix(recurrence));
    const auto gate = [&](int index) { return slice(total, 1, index * size, size); };
    cell = sigmoid(gate(2)) * cell + sigmoid(gate(0)) * tanh(gate(3));
    hidden = sigmoid(gate(1)) * tanh(cell);
    all.push_back(hidden);
  }
  return {stack(all, 0), cell};
}

}  // namespace

LstmResult lstm(Value gates, Value recurrence, Value hidden, Value cell) {
  const DType dtype = gates.dtype();
  const Shape shape{gates.size(0), hidden.size(0), hidden.size(1)};
  if (gates.size() == 0) return {full(gates.graph(), {dtype, shape}, 0), cell};
  if (wide(dtype) != DType::Float32) return lstm_definition(gates, recurrence, hidden, cell);
  const Type all{DType::Float32, shape};
  gates = widen(gates);
  cell = widen(cell);
  const Value result = gates.graph().add(Op::Lstm, {gates, widen(recurrence), widen(hidden), cell},
                                         {all, cell.type(), all, gates.type()});
  return {cast(result, dtype), cast(result.sibling(1), dtype)};
}

}  // namespace onnxgrad::ir
