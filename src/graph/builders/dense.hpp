// Builders of matmuls and convolutions. Images are channels-last (NHWC), and weights are [taps...,
// channels / groups, filters].
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// As in NumPy. The result has the operands' type unless `result` names another.
Value matmul(Value a, Value b, DType result = DType::Undefined);

/// `positions` is the output's size along each spatial axis.
Value conv(Value image, Value weight, const Window& window, const Shape& positions,
           DType result = DType::Undefined);
/// The gradient of conv for its image, whose spatial sizes are `positions`.
Value conv_data_grad(Value gradient, Value weight, const Window& window, const Shape& positions,
                     DType result = DType::Undefined);
Value conv_weight_grad(Value image, Value gradient, const Window& window,
                       DType result = DType::Undefined);

/// The definition of the MatMul primitive, for types that no kernel takes.
Value matmul_definition(Value a, Value b);

}  // namespace onnxgrad::ir
