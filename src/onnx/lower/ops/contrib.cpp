// The com.microsoft fused operators that ONNX Runtime's optimizer writes into transformers.
#include "onnx/lower/node.hpp"
#include "onnx/lower/ops/attention.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

constexpr const char* kDomain = "com.microsoft.";

Value plus_optional(Node& node, Value x, size_t index) {
  return node.optional(index) ? x + broadcast_to(node.input(index), x.shape()) : x;
}

/// Converts ONNX Runtime's mask input to a boolean mask of the keys. The input is a length for each
/// sample, perhaps followed by a start for each, or a mask of two to four axes.
Value visible_keys(Value mask, const AttentionInputs& inputs) {
  const int64_t batch = inputs.key.size(0), keys = inputs.key.size(2);
  mask = cast(mask, DType::Int64);
  if (mask.rank() == 2) return reshape(mask, {mask.size(0), 1, 1, mask.size(1)}) > 0;
  if (mask.rank() == 3) return unsqueeze(mask, 1) > 0;
  if (mask.rank() == 4)
    return slice(slice(mask, 2, keys - inputs.query.size(2), inputs.query.size(2)), 3, 0, keys) > 0;
  if (mask.size() != batch && mask.size() != 2 * batch)
    fail("a mask of the shape {} is not supported", mask.shape());
  const auto bound = [&](int64_t first) {
    return reshape(slice(mask, 0, first, batch), {batch, 1, 1, 1});
  };
  const Value key = count_up(mask.graph(), keys);
  return mask.size() == batch ? key < bound(0) : logical_and(key < bound(0), key >= bound(batch));
}

/// `heads` holds Q, K and V, and `mask` and `bias` are input indices. A masked key is not excluded:
/// mask_filter_value is added to its score.
Attended attend_masked(Node& node, const Values& heads, size_t mask, size_t bias) {
  AttentionInputs inputs = attention_of(heads[0], heads[1], heads[2], node.number("scale", 0));
  const Value zero = scalar(node.graph(), wide(heads[0].dtype()), 0);
  const double lowered = node.number("mask_filter_value", -10000);
  inputs.bias = node.optional(bias) ? widen(node.input(bias)) : zero;
  if (node.optional(mask))
    inputs.bias = inputs.bias + select(visible_keys(node.input(mask), inputs), zero, lowered);
  if (node.flag("unidirectional"))
    restrict_to(inputs, key_distances(inputs) <= heads[1].size(2) - heads[0].size(2));
  return attend(inputs);
}

Values projected_attention(Node& node) {
  for (const char* name : {"do_rotary", "past_present_share_buffer", "rotary_embedding_dim"}) {
    if (node.flag(name)) fail("{} is not supported", name);
  }
  const Value x = node.ranked(0, 3), weight = node.ranked(1, 2);
  const Integers sizes =
      node.integers("qkv_hidden_sizes").value_or(Integers(3, weight.size(1) / 3));
  if (sizes.size() != 3) fail("qkv_hidden_sizes is {}, but must have 3 numbers", sizes);
  check_shape(sizes);
  const Value all = plus_optional(node, matmul(x, weight), 2);
  Values heads;
  for (int64_t i = 0, start = 0; i < 3; start += sizes[i++]) {
    heads.push_back(split_heads(slice(all, 2, start, sizes[i]), node.integer("num_heads")));
    if (i > 0 && node.optional(4))
      heads[i] = concat({pick(node.ranked(4, 5), 0, i - 1), heads[i]}, 2);
  }
  return {join_heads(attend_masked(node, heads, 3, 5).result),
          node.wants(1) ? stack({heads[1], heads[2]}, 0) : Value()};
}

Values multi_head_attention(Node& node) {
  if (node.optional(8) || node.optional(9)) fail("a cache of fixed size is not supported");
  const int64_t count = node.integer("num_heads");
  Values heads;
  for (int64_t i = 0, start = 0; i < 3; ++i) {
    // Queries, keys and values may come together, as [batch, positions, heads, 3 or 2, width].
    const int64_t owner = node.input(0).rank() == 5            ? 0
                          : i > 0 && node.input(1).rank() == 5 ? 1
                                                               : i;
    Value x = node.input(owner);
    const bool is_projected = x.rank() == 4;
    x = x.rank() == 5  ? move_axis(pick(x, 3, i - owner), 2, 1)
        : is_projected ? x
                       : split_heads(node.ranked(owner, 3), count);
    const int64_t size = x.size(1) * x.size(3);
    if (node.optional(3) && !is_projected)
      x = x + reshape(slice(node.input(3), 0, start, size), {x.size(1), 1, x.size(3)});
    start += size;
    heads.push_back(i > 0 && node.optional(5 + i) ? concat({node.input(5 + i), x}, 2) : x);
  }
  const Attended found = attend_masked(node, heads, 4, 5);
  return {join_heads(found.result), heads[1], heads[2], cast(found.masked, heads[0].dtype())};
}

Value contrib_rotary_embedding(Node& node) {
  if (node.number("scale", 1) != 1 || node.flag("is_packed_batching"))
    fail("a scale and packed batches are not supported");
  const Value given = node.input(0);
  const int64_t half = node.ranked(2, 2).size(1), count = node.integer("num_heads", 0);
  node.attribute("rotary_embedding_dim");  // The cache has that width.
  const Value x =
      given.rank() == 3
          ? split_heads(given, count > 0 ? count : given.size(2) / std::max<int64_t>(2 * half, 1))
          : node.ranked(0, 4);
  // A single position is that of the first token.
  const Value positions = node.input(1).size() == 1
                              ? reshape(node.input(1), {1, 1}) + count_up(x.graph(), x.size(2))
                              : node.ranked(1, 2);
  const auto angles = [&](size_t index) {
    return unsqueeze(
        gather(node.input(index), checked_indices(positions, node.input(index).size(0)), 0), 1);
  };
  const Value y = rotated(x, angles(2), angles(3), node.flag("interleaved"));
  return given.rank() == 3 ? join_heads(y) : y;
}

Values skip_normalization(Node& node, bool centered) {
  const Value total = plus_optional(node, plus_optional(node, node.input(0), 1), centered ? 4 : 3);
  const Normalization how{
      {normalize_axis(-1, total.rank())}, node.number("epsilon", 1e-12F), centered};
  const Normalized result =
      normalize(total, node.input(2), centered ? node.optional(3) : Value(), how);
  return {result.y, result.mean, inverse_deviation(result.variance, how.epsilon), total};
}

Values simplified_normalization(Node& node) {
  const Value x = node.input(0);
  node.attribute("stash_type");
  const Normalization how{axis_range(node.axis("axis", -1, x.rank()), x.rank()),
                          node.number("epsilon", 1e-5F), false};
  const Normalized result = normalize(x, node.input(1), {}, how);
  return {cast(result.y, node.input(1).dtype()), inverse_deviation(result.variance, how.epsilon)};
}

/// EmbedLayerNormalization. In its quantized form, the three tables and the norm's scale and shift,
/// which are inputs 2 to 6, have their scales at 8 to 12 and their zero points at 13 to 17.
Values embed_and_normalize(Node& node, bool is_quantized) {
  const Value words = node.ranked(0, 2);
  const auto as_floats = [&](size_t index, Value x) {
    if (!is_quantized) return x;
    const Value scale = reshape(node.input(index + 6), {});
    return (cast(x, scale.dtype()) - cast(reshape(node.input(index + 11), {}), scale.dtype())) *
           scale;
  };
  const auto rows = [&](size_t table, Value indices) {
    return as_floats(table, gather(node.ranked(table, 2),
                                   checked_indices(indices, node.input(table).size(0)), 0));
  };
  Value total = rows(2, words) +
                rows(3, !is_quantized && node.optional(8) ? node.input(8) : iota_along(words, 1));
  if (node.optional(1)) total = total + rows(4, node.input(1));
  node.attribute("mask_index_type");
  const Value mask = node.optional(7) ? node.shaped(7, words.shape()) : full_like(words, 0);
  const Value y = normalize(total, as_floats(5, node.input(5)), as_floats(6, node.input(6)),
                            {{2}, node.number("epsilon", 1e-12F)})
                      .y;
  return {y, squeeze(sum(cast(equal(mask, 1), DType::Int32), {1}), 1), total};
}

Value fused_matmul(Node& node) {
  const auto operand = [&](size_t index, const char* batch, const char* matrix) {
    const Value x = node.flag(batch) ? move_axis(node.input(index), 0, -2) : node.input(index);
    return node.flag(matrix) && x.rank() > 1 ? transpose_matrix(x) : x;
  };
  return matmul(operand(0, "transBatchA", "transA"), operand(1, "transBatchB", "transB")) *
         node.number("alpha", 1);
}

}  // namespace

void add_contrib(Registry& registry) {
  const auto add = [&](const char* name, const char* roles, auto lower) {
    registry.add(std::string(kDomain) + name, roles, lower);
  };
  add("Attention", "dwwsdds", projected_attention);
  add("MultiHeadAttention", "dddwsddds", multi_head_attention);
  add("RotaryEmbedding", "ds", contrib_rotary_embedding);
  add("SkipLayerNormalization", "ddaaw", [](Node& node) { return skip_normalization(node, true); });
  add("SkipSimplifiedLayerNormalization", "ddaw",
      [](Node& node) { return skip_normalization(node, false); });
  add("EmbedLayerNormalization", "sswwwaas",
      [](Node& node) { return embed_and_normalize(node, false); });
  add("QEmbedLayerNormalization", "s", [](Node& node) { return embed_and_normalize(node, true); });
  add("FusedMatMul", "w", fused_matmul);
  for (const char* name : {"Gelu", "BiasGelu"}) {
    add(name, "dw", [](Node& node) { return gelu(plus_optional(node, node.input(0), 1), false); });
  }
  add("FastGelu", "dw",
      [](Node& node) { return gelu(plus_optional(node, node.input(0), 1), true); });
  add("QuickGelu", "d", [](Node& node) {
    return node.input(0) * sigmoid(node.input(0) * node.number("alpha", 1.702F));
  });
  // ONNX Runtime puts this one in the standard domain.
  registry.add("SimplifiedLayerNormalization", "da", simplified_normalization);
}

}  // namespace onnxgrad::onnx
