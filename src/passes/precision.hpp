// Mixed precision, as a rewrite of a graph that already has its backward pass.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

struct Narrowing {
  DType dtype;              // Of activations and their gradients.
  bool eight_bit_products;  // Operands of matmuls and convolutions are scaled, and then FP8.
};

/// Builds `results` anew, with the operands of matmuls and convolutions narrow, and with them what
/// is computed from their results. Each comes back in the type that it had.
Values narrow(const Values& results, const Narrowing& how);

}  // namespace onnxgrad::ir
