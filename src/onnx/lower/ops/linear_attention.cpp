// LinearAttention and CausalConvWithState, the layers of models that replace attention with a
// recurrent state of fixed size.
#include <cmath>

#include "onnx/lower/node.hpp"
#include "onnx/lower/ops/attention.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

/// Unrolled over time, with a state S[key width, value width] for each head and rows q, k, v: S =
/// decay * S, then S += k^T v, and y = scale * q S. The delta rule uses rate * (v - k S) for v.
Values linear_attention(Node& node) {
  const size_t rule = node.choice("update_rule", {"gated_delta", "linear", "gated", "delta"});
  const bool decays = rule == 0 || rule == 2, corrects = rule == 0 || rule == 3;
  node.attribute("chunk_size");  // A hint for speed.
  const int64_t key_heads = node.integer("kv_num_heads");
  const int64_t heads =
      node.integer("v_num_heads", 0) != 0 ? node.integer("v_num_heads") : key_heads;
  const auto split = [&](size_t index, int64_t count) {
    return split_heads(widen(node.ranked(index, 3)), count);
  };
  Value query = split(0, node.integer("q_num_heads"));
  query = shared_among(query, std::max(query.size(1), heads));
  const Value key = shared_among(split(1, key_heads), heads), value = split(2, heads);
  const Value decay = decays ? exp(split(4, heads)) : Value();
  const Value rate = corrects ? split(5, node.input(5).size(-1)) : Value();
  const Type type{key.dtype(), {key.size(0), heads, key.size(3), value.size(3)}};
  Value state =
      node.optional(3) ? cast(node.shaped(3, type.shape), type.dtype) : full(node.graph(), type, 0);
  // The empty first pieces give the results their shapes if there are no steps.
  Values outputs{
      full(node.graph(), {type.dtype, {key.size(0), query.size(1), 0, value.size(3)}}, 0)};
  Values states{slice(unsqueeze(state, 1), 1, 0, 0)};
  for (int64_t time = 0; time < query.size(2); ++time) {
    const auto row = [&](Value x) { return slice(x, 2, time, 1); };
    if (decays) state = state * transpose_matrix(row(decay));
    const Value written =
        corrects ? row(rate) * (row(value) - matmul(row(key), state)) : row(value);
    state = state + transpose_matrix(row(key)) * written;
    states.push_back(unsqueeze(state, 1));
    outputs.push_back(matmul(row(query), shared_among(state, query.size(1))));
  }
  const double scale = node.number("scale", 0);
  const Value y =
      join_heads(concat(outputs, 2)) * (scale != 0 ? scale : 1 / std::sqrt(key.size(3)));
  const DType kept = node.input(node.optional(3) ? 3 : 0).dtype();
  return {cast(y, node.input(0).dtype()), cast(state, kept), cast(concat(states, 1), kept)};
}

Values causal_conv(Node& node) {
  const Value x = node.ranked(0, 3);
  const int64_t channels = x.size(1), taps = node.ranked(1, 3).size(2),
                dilation = node.integer("dilation", 1);
  if (taps < 1 || dilation < 1 || dilation > 1 << 24)
    fail("{} taps with a dilation of {} make no window", taps, dilation);
  const int64_t history = (taps - 1) * dilation;
  const Value whole = node.optional(3)
                          ? concat({node.shaped(3, {x.size(0), channels, history}), x}, 2)
                          : pad_axis(x, 2, history, 0);
  const Value weight = transpose(node.shaped(1, {channels, 1, taps}), {2, 1, 0});
  Value y = widen(
      conv(transpose_matrix(whole), weight, {{taps}, {1}, {dilation}, {0}, channels}, {x.size(2)}));
  if (node.optional(2)) y = y + widen(node.shaped(2, {channels}));
  if (node.choice("activation", {"none", "silu", "swish"}) > 0) y = y * sigmoid(y);
  return {transpose_matrix(cast(y, x.dtype())), slice(whole, 2, x.size(2), history)};
}

}  // namespace

void add_linear_attention(Registry& registry) {
  registry.add("LinearAttention", "d", linear_attention);
  registry.add("CausalConvWithState", "dwwd", causal_conv);
}

}  // namespace onnxgrad::onnx
