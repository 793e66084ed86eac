// The recurrences of LSTM and GRU. The product with the input is an ordinary matmul before them.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

struct Recurred {
  Value hidden;     // [steps, batch, size]
  Value last_cell;  // [batch, size]. A GRU's cell is its hidden state.
};

/// `gates` is [steps, batch, 4 * size] and `recurrence` [4 * size, size], both in ONNX's order:
/// input, output, forget, cell. `hidden` and `cell` are [batch, size]. At a step where `counts`,
/// which is absent or [steps, batch, 1], is false, a sample keeps its cell, and its hidden state is
/// zero.
Recurred lstm(Value gates, Value recurrence, Value hidden, Value cell, Value counts = {});

/// The same with three gates: update, reset, candidate. The reset gate scales the last third of the
/// product with the recurrence, after `late_bias`, which is [size], has been added to that.
Recurred gru(Value gates, Value recurrence, Value late_bias, Value hidden, Value counts = {});

}  // namespace onnxgrad::ir
