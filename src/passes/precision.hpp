// Automatic mixed precision. It rewrites a graph that already has its backward pass, so gradient
// rules need not know of it, and weight gradients can stay in float32. "Narrow" means the
// low-precision float type (bf16 or fp16), and "wide" means float32.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

struct Narrowing {
  DType dtype;              // Of activations and their gradients.
  bool eight_bit_products;  // Operands of matmuls and convolutions are scaled, and then FP8.
};

/// Rebuilds `results` so that the operands of matmuls and convolutions are narrow, as are the
/// values computed from their results where that is safe. Each result is cast back to its original
/// type.
Values narrow(const Values& results, const Narrowing& how);

}  // namespace onnxgrad::ir
