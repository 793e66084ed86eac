// Fused scaled dot-product attention: one primitive, which never stores the whole score matrix.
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

/// The operand indices of Attention, where ValueHeads is V. AttentionGrad has one more,
/// OutputGradient, which is the gradient of the output.
enum AttentionOperand : uint8_t {
  Query,
  Key,
  ValueHeads,
  Visible,
  Bias,
  RandomKey,
  Ratio,
  OutputGradient
};

/// The index of AttentionGrad's optional result after dQ, dK and dV. It is float32, and as large as
/// the scores.
constexpr size_t kBiasGradient = 3;

Value attention(const AttentionInputs& inputs);

}  // namespace onnxgrad::ir
