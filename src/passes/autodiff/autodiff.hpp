// Reverse-mode automatic differentiation, which appends the backward pass to the same graph.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// A value, and the gradient that arrives at it.
struct Seed {
  Value value, gradient;
};

/// The type that gradients of `dtype` have. Eight bits are too few for them.
inline DType gradient_type(DType dtype) { return size_of(dtype) == 1 ? DType::Float32 : dtype; }

/// Appends the backward pass, and returns one gradient for each of `sources`. It is absent where
/// none arrives. Nothing is built for values that lead to no source.
Values differentiate(const std::vector<Seed>& seeds, const Values& sources,
                     Phase phase = Phase::Backward);

}  // namespace onnxgrad::ir
