// Attention as one primitive, which never holds the whole matrix of scores.
#pragma once

#include "graph/graph.hpp"

namespace onnxgrad::ir {

/// `dropout(softmax(select(visible, scale * query @ key^T, fill) + bias)) @ value`.
struct AttentionInputs {
  Value query, key, value;  // [batch..., positions, width], with equal batch axes.
  Value visible, bias;      // They broadcast to the scores, and may be absent.
  Value random_key, ratio;  // The scalars of dropout, or absent.
  Scoring scoring;
};

/// The operands of Attention, which AttentionGrad follows with the arriving gradient.
enum AttentionOperand : uint8_t { Query, Key, Contents, Visible, Bias, RandomKey, Ratio, Arriving };

Value attention(const AttentionInputs& inputs);
/// The gradient for the bias. It is as large as the scores, and so is not the kernel's.
Value attention_bias_gradient(Value result, Value gradient);

}  // namespace onnxgrad::ir
