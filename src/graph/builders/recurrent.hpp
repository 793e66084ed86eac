// The recurrences of LSTM and GRU. The input projection is an ordinary matmul, done beforehand.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

struct Recurred {
  Value hidden;     // [steps, batch, size]
  Value last_cell;  // [batch, size]. A GRU's cell is its hidden state.
};

/// `gates` is the input projection, [steps, batch, 4 * size], and `recurrence` the recurrent
/// weight, [4 * size, size]. Both are in ONNX's order: input, output, forget, cell. `hidden` and
/// `cell` are [batch, size]. `counts` is absent, or a [steps, batch, 1] mask of valid time steps.
/// Where it is false, a sample keeps its cell, and its hidden state is zero.
Recurred lstm(Value gates, Value recurrence, Value hidden, Value cell, Value counts = {});

/// The same with three gates: update, reset, candidate. The reset gate scales the last third of
/// hidden @ recurrence^T, after `late_bias`, which is [size], has been added to that.
Recurred gru(Value gates, Value recurrence, Value late_bias, Value hidden, Value counts = {});

}  // namespace onnxgrad::ir
