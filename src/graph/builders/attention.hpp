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

/// The result of AttentionGrad that follows those three, if it is asked for. It is float32, and as
/// large as the scores.
constexpr size_t kBiasGradient = 3;

Value attention(const AttentionInputs& inputs);

}  // namespace onnxgrad::ir
