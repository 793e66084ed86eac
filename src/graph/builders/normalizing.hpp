// Builders of softmax, cross-entropy and norms, each with its definition in simpler primitives.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

Value softmax(Value x, int axis);
Value log_softmax(Value x, int axis);
/// Along the last axis. A row that is all minus infinity gives zeros, and so does its gradient.
Value softmax_or_zeros(Value x);

struct ClassLoss {
  Value loss;         // -log softmax(logits)[label]
  Value log_sum_exp;  // of the logits
};
/// Classes lie along the last axis. `labels` are int64, within range, and lack that axis.
ClassLoss cross_entropy(Value logits, Value labels);

struct Normalized {
  Value y, mean, variance;
};
/// `(x - mean) / sqrt(variance + epsilon) * scale + bias`, with the biased variance.
/// `scale` and `bias` broadcast to `x`, and may be absent.
Normalized normalize(Value x, Value scale, Value bias, const Normalization& how);
/// Over groups of the channels along axis 1. There is a scale and a bias for each channel or group.
Normalized normalize_groups(Value x, Value scale, Value bias, int64_t groups, double epsilon);
Value inverse_deviation(Value variance, double epsilon);
/// Whether the scale is the same for all elements that share a mean, as in batch norm.
bool scale_is_shared(Value scale, const Axes& axes);

Value softmax_definition(Value x);
Value log_softmax_definition(Value x);
ClassLoss cross_entropy_definition(Value logits, Value labels);
/// Its `y` is at least float32.
Normalized norm_definition(Value x, Value scale, Value bias, const Normalization& how);

}  // namespace onnxgrad::ir
