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

/// Each of its heads serves as many of `heads`.
ir::Value shared_among(ir::Value x, int64_t heads);

/// Checks the shapes, shares the heads of keys and values, and takes 0 for the usual scale. Keys
/// that are not visible count for nothing.
ir::AttentionInputs attention_of(ir::Value query, ir::Value key, ir::Value value, double scale);
/// Makes keys invisible where `visible` is false.
void restrict_to(ir::AttentionInputs& inputs, ir::Value visible);
/// For each query and key, by how much the key's position lies after the query's.
ir::Value key_distances(const ir::AttentionInputs& inputs);

/// The result, with all that leads to it. Scores are capped unless `softcap` is 0.
struct Attended {
  ir::Value scores, capped, masked, probabilities, result;
};
Attended attend(const ir::AttentionInputs& inputs, double softcap = 0);

/// Turns pairs of the first elements of each head by the angles of `cosines` and `sines`.
ir::Value rotated(ir::Value x, ir::Value cosines, ir::Value sines, bool interleaved);

}  // namespace onnxgrad::onnx
