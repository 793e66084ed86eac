// Attention and rotary embeddings.
#include "onnx/lower/ops/attention.hpp"

#include <cmath>

#include "onnx/lower/node.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

void apply_masks(Node& node, AttentionInputs& inputs) {
  const int64_t keys = inputs.key.size(2);
  if (Value mask = node.optional(3)) {
    const bool selects = mask.dtype() == DType::Bool;
    mask = selects ? mask : cast(mask, wide(inputs.query.dtype()));
    mask =
        pad_axis(mask, -1, 0, std::max<int64_t>(keys - mask.size(-1), 0), selects ? 0 : -INFINITY);
    (selects ? inputs.visible : inputs.bias) = mask;
  }
  Value ahead = key_distances(inputs) - (node.optional(4) ? node.input(4).size(2) : 0);
  if (node.optional(6)) {
    const int64_t batch = inputs.query.size(0);
    const Value lengths = reshape(node.shaped(6, {batch}), {batch, 1, 1, 1});
    restrict_to(inputs, count_up(node.graph(), keys) < lengths);
    if (!node.optional(4)) ahead = ahead - (lengths - inputs.query.size(2));
  }
  if (node.flag("is_causal")) restrict_to(inputs, ahead <= 0);
  if (const int64_t size = node.integer("left_window_size", -1); size >= 0)
    restrict_to(inputs, ahead >= -size);
  if (const int64_t size = node.integer("right_window_size", -1); size >= 0)
    restrict_to(inputs, ahead <= size);
}

Values attention_node(Node& node) {
  const bool is_flat = node.input(0).rank() == 3;
  const auto heads = [&](size_t index, const char* name) {
    node.attribute(name);
    const Value x =
        is_flat ? split_heads(node.ranked(index, 3), node.integer(name)) : node.ranked(index, 4);
    return index > 0 && node.optional(3 + index) ? concat({node.input(3 + index), x}, 2) : x;
  };
  const Value key = heads(1, "kv_num_heads"), value = heads(2, "kv_num_heads");
  AttentionInputs inputs =
      attention_of(heads(0, "q_num_heads"), key, value, node.number("scale", 0));
  apply_masks(node, inputs);
  node.attribute("softmax_precision");  // It is at least float32.
  const Attended found = attend(inputs, node.number("softcap", 0));
  const std::array stages{found.scores, found.capped, found.masked, found.probabilities};
  const auto stage = static_cast<size_t>(node.integer("qk_matmul_output_mode", 0));
  if (stage >= stages.size()) fail("qk_matmul_output_mode must be from 0 to 3");
  return {is_flat ? join_heads(found.result) : found.result, key, value,
          cast(stages[stage], key.dtype())};
}

Value flex_attention(Node& node) {
  const AttentionInputs inputs = attention_of(node.ranked(0, 4), node.ranked(1, 4),
                                              node.ranked(2, 4), node.number("scale", 0));
  const DType dtype = node.dtype("softmax_precision", wide(inputs.query.dtype()));
  const Attended plain = attend(inputs);
  if (node.proto().find("score_mod") == nullptr && node.proto().find("prob_mod") == nullptr)
    return plain.result;
  const auto modified = [&](const char* name, Value x) {
    if (node.proto().find(name) == nullptr) return x;
    const Values results = node.subgraph(name, {x});
    if (results.size() != 1 || results[0].type() != x.type())
      fail("{} must return one tensor like its input", name);
    return results[0];
  };
  const Value probabilities =
      modified("prob_mod", softmax(modified("score_mod", cast(plain.scores, dtype)), -1));
  return cast(matmul(probabilities, cast(inputs.value, dtype)), inputs.value.dtype());
}

Value rotary_embedding(Node& node) {
  const bool is_flat = node.input(0).rank() == 3;
  node.attribute("num_heads");
  const Value x =
      is_flat ? split_heads(node.input(0), node.integer("num_heads")) : node.ranked(0, 4);
  const int64_t width = node.integer("rotary_embedding_dim", 0);
  const auto angles = [&](size_t index) {
    const Value table =
        node.optional(3) ? gather(node.ranked(index, 2),
                                  checked_indices(node.ranked(3, 2), node.input(index).size(0)), 0)
                         : node.ranked(index, 3);
    if (2 * table.size(-1) != (width > 0 ? width : x.size(3)))
      fail("the cache {} does not hold half of the elements that turn", node.input(index).shape());
    return unsqueeze(table, 1);
  };
  const Value y = rotated(x, angles(1), angles(2), node.flag("interleaved"));
  return is_flat ? join_heads(y) : y;
}

}  // namespace

Value shared_among(Value x, int64_t heads) {
  if (x.size(1) == 0 || heads % x.size(1) != 0) fail("{} heads cannot share {}", heads, x.size(1));
  return repeat_each(x, 1, heads / x.size(1));
}

AttentionInputs attention_of(Value query, Value key, Value value, double scale) {
  if (key.size(0) != query.size(0) || value.size(0) != query.size(0) ||
      key.size(3) != query.size(3) || value.size(2) != key.size(2)) {
    fail("the queries {}, keys {} and values {} do not fit", query.shape(), key.shape(),
         value.shape());
  }
  if (!is_float(query.dtype()) || key.dtype() != query.dtype())
    fail("the queries and keys must be floats of one type, but are {} and {}", query.dtype(),
         key.dtype());
  AttentionInputs inputs{};
  inputs.query = query;
  inputs.key = shared_among(key, query.size(1));
  inputs.value = cast(shared_among(value, query.size(1)), query.dtype());
  inputs.scoring = {scale != 0 ? scale : 1 / std::sqrt(query.size(3)), -INFINITY, true};
  return inputs;
}

void restrict_to(AttentionInputs& inputs, Value visible) {
  inputs.visible = inputs.visible ? logical_and(inputs.visible, visible) : visible;
}

Value key_distances(const AttentionInputs& inputs) {
  Graph& graph = inputs.key.graph();
  return count_up(graph, inputs.key.size(2)) -
         count_up(graph, inputs.query.size(2), DType::Int64, 1);
}

// All stages are built, but unused ones are dropped as dead code, so the scores are materialised
// only if an output needs them.
Attended attend(const AttentionInputs& inputs, double softcap) {
  const DType dtype = inputs.query.dtype();
  Attended found;
  found.scores =
      matmul(inputs.query, transpose_matrix(inputs.key), wide(dtype)) * inputs.scoring.scale;
  found.masked = found.capped = softcap > 0 ? softcap * tanh(found.scores / softcap) : found.scores;
  const Shape& shape = found.scores.shape();
  if (inputs.visible)
    found.masked = select(broadcast_to(inputs.visible, shape), found.masked, inputs.scoring.fill);
  if (inputs.bias) found.masked = found.masked + broadcast_to(widen(inputs.bias), shape);
  found.probabilities = softmax_or_zeros(found.masked);
  const bool has_kernel = softcap <= 0 && inputs.query.size() > 0 && inputs.value.size() > 0;
  found.result = cast(
      has_kernel ? attention(inputs) : matmul(found.probabilities, widen(inputs.value)), dtype);
  return found;
}

Value rotated(Value x, Value cosines, Value sines, bool interleaved) {
  const int64_t half = cosines.size(-1), step = interleaved ? 2 : 1;
  const Value first = widen(slice(x, -1, 0, half, step));
  const Value second = widen(slice(x, -1, interleaved ? 1 : half, half, step));
  const Value c = broadcast_to(widen(cosines), first.shape()),
              s = broadcast_to(widen(sines), first.shape());
  const Values turned{c * first - s * second, s * first + c * second};
  const Value front = interleaved ? join_axes(stack(turned, -1), -2) : concat(turned, -1);
  return concat({cast(front, x.dtype()), slice(x, -1, 2 * half, x.size(-1) - 2 * half)}, -1);
}

void add_attention(Registry& registry) {
  registry.add("Attention", "dddddds", attention_node);
  registry.add("ai.onnx.preview.FlexAttention", "d", flex_attention);
  registry.add("RotaryEmbedding", "ds", rotary_embedding);
}

}  // namespace onnxgrad::onnx
