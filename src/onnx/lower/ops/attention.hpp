// What the attention operators of all domains share. Tensors are [batch, heads, positions, width].
#pragma once

#include "graph/builders/attention.hpp"
#include "onnx/lower/node.hpp"

namespace onnxgrad::onnx {

/// From [batch, positions, heads * width], and back.
inline ir::Value split_heads(ir::Value x, int64_t heads) {
  return ir::move_axis(ir::split_axis(x, 2, heads), 2, 1);
}
inline ir::Value join_heads(ir::Value x) { return ir::join_axes(ir::move_axis(x, 1, 2), 2); }

/// Grouped-query attention: repeats each head of `x`, to make `heads` in all.
ir::Value shared_among(ir::Value x, int64_t heads);

/// Checks the shapes, and repeats the key and value heads to match the query's. A scale of 0 means
/// 1 / sqrt(width). Masked keys get a score of -infinity.
ir::AttentionInputs attention_of(ir::Value query, ir::Value key, ir::Value value, double scale);
/// Makes keys invisible where `visible` is false.
void restrict_to(ir::AttentionInputs& inputs, ir::Value visible);
/// The key's position minus the query's, as [queries, keys].
ir::Value key_distances(const ir::AttentionInputs& inputs);

/// The stages of attention: scores = scale * Q K^T, capped = softcap * tanh(scores / softcap)
/// unless `softcap` is 0, then masks and bias, the softmax, and result = P V.
struct Attended {
  ir::Value scores, capped, masked, probabilities, result;
};
Attended attend(const ir::AttentionInputs& inputs, double softcap = 0);

/// Rotary position embedding (RoPE): rotates pairs among each head's leading elements by the given
/// angles. A pair is adjacent if `interleaved`, and otherwise half the rotated width apart.
ir::Value rotated(ir::Value x, ir::Value cosines, ir::Value sines, bool interleaved);

}  // namespace onnxgrad::onnx
