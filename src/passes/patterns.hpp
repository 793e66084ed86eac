// Pattern matching that recovers attention and log-sum-exp from the small operators into which
// exporters decompose them. Lowering calls these before autodiff, so the matches get their own
// gradients. To "raise" is the opposite of to lower.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// Builds `log(x)`. If `x` is a sum of exponentials, it builds a stable log-sum-exp, which neither
/// overflows nor loses small terms.
Value match_log_sum_exp(Value x);

/// Builds `probabilities @ value` as one Attention node, if `probabilities` is softmax(Q K^T) with
/// optional scales, masks, biases and dropout. Otherwise the result is absent.
Value match_attention(Value probabilities, Value value);

}  // namespace onnxgrad::ir
