// One primitive for both kinds of cell, and its definition step by step.
#include "graph/builders/recurrent.hpp"

#include <cmath>

#include "graph/builders/dense.hpp"
#include "graph/builders/elementwise.hpp"
#include "graph/builders/views.hpp"

namespace onnxgrad::ir {
namespace {

Recurred recurrence_definition(CellKind kind, Value gates, Value recurrence, Value hidden,
                               Value cell) {
  using enum gate::OfLstm;
  using enum gate::OfGru;
  const int64_t size = hidden.size(1);
  Values all;
  for (int64_t step = 0; step < gates.size(0); ++step) {
    const Value product = matmul(hidden, transpose_matrix(recurrence));
    const Value total =
        pick(gates, 0, step) + pad_axis(product, 1, 0, gates.size(2) - product.size(1));
    const auto of = [&](int index) { return slice(total, 1, index * size, size); };
    if (kind == CellKind::Lstm) {
      cell = sigmoid(of(Forget)) * cell + sigmoid(of(Input)) * tanh(of(Candidate));
      hidden = sigmoid(of(Output)) * tanh(cell);
    } else {
      const Value candidate = tanh(of(Candidate) + sigmoid(of(Reset)) * of(Memory));
      hidden = cell = candidate + sigmoid(of(Update)) * (cell - candidate);
    }
    all.push_back(hidden);
  }
  return {stack(all, 0), cell};
}

Recurred recur(CellKind kind, Value gates, Value recurrence, Value hidden, Value cell) {
  const DType dtype = gates.dtype();
  const Shape shape{gates.size(0), hidden.size(0), hidden.size(1)};
  if (gates.size() == 0) return {full(gates.graph(), {dtype, shape}, 0), cell};
  if (wide(dtype) != DType::Float32)
    return recurrence_definition(kind, gates, recurrence, hidden, cell);
  const Type all{DType::Float32, shape};
  gates = widen(gates);
  cell = widen(cell);
  const Value result =
      gates.graph().add(Op::Recurrence, {gates, widen(recurrence), widen(hidden), cell},
                        {all, cell.type(), all, gates.type()}, kind);
  return {cast(result, dtype), cast(result.sibling(1), dtype)};
}

/// Gives masked time steps the pre-activations `idle`, which saturate the gates to exactly 0 or 1.
/// So those steps keep the cell exactly, and get no gradient.
Value idle_unless(Value counts, Value gates, const std::array<double, 4>& idle) {
  if (!counts) return gates;
  Values pieces;
  for (const double each : idle)
    pieces.push_back(full(gates.graph(), {gates.dtype(), {gates.size(2) / 4}}, each));
  return select(counts, gates, concat(pieces, 0));
}

}  // namespace

Recurred lstm(Value gates, Value recurrence, Value hidden, Value cell, Value counts) {
  return recur(CellKind::Lstm, idle_unless(counts, gates, {-INFINITY, -INFINITY, INFINITY, 0}),
               recurrence, hidden, cell);
}

Recurred gru(Value gates, Value recurrence, Value late_bias, Value hidden, Value counts) {
  const int64_t size = hidden.size(1);
  gates = concat({broadcast_to(late_bias, {gates.size(0), gates.size(1), size}), gates}, 2);
  recurrence = concat({slice(recurrence, 0, 2 * size, size), slice(recurrence, 0, 0, 2 * size)}, 0);
  Recurred result = recur(CellKind::Gru, idle_unless(counts, gates, {0, INFINITY, -INFINITY, 0}),
                          recurrence, hidden, hidden);
  if (counts) result.hidden = select(counts, result.hidden, 0);
  return result;
}

}  // namespace onnxgrad::ir
