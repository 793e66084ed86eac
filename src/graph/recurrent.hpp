// The LSTM recurrence. The product with the input is an ordinary matmul, done before it.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

struct LstmResult {
  Value hidden;     // [steps, batch, size]
  Value last_cell;  // [batch, size]
};

/// `gates` is [steps, batch, 4 * size] and `recurrence` [4 * size, size], both in ONNX's order:
/// input, output, forget, cell. `hidden` and `cell` are [batch, size].
LstmResult lstm(Value gates, Value recurrence, Value hidden, Value cell);

}  // namespace onnxgrad::ir
