// ONNX Runtime's GroupQueryAttention, the attention of onnxruntime-genai's models: rotary
// embeddings, a key-value cache in which each sample has its own length, and causal or local
// attention. The lengths are data and not guards, so one program serves all paddings of a shape.
#include "onnx/lower/node.hpp"
#include "onnx/lower/ops/attention.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

/// A position is a token's index in its whole sequence. Those that differ among samples have the
/// shape [batch, 1, 1, 1], or [batch, 1, tokens, 1], to broadcast against heads and scores.
class GroupQueryAttention {
 public:
  explicit GroupQueryAttention(Node& node)
      : node_(node), graph_(node.graph()), window_(node.integer("local_window_size", -1)) {
    for (const char* name : {"k_quant_type", "v_quant_type"}) node.choice(name, {"NONE"});
    if (node.optional(KeyScale) || node.optional(ValueScale) || node.flag("kv_cache_bit_width"))
      fail("a quantized cache is not supported");
    if (window_ == 0 || window_ < -1) fail("local_window_size must be positive or -1");
    read_heads();
    read_lengths();
    normalize_heads();
    rotate_heads();
  }

  Values results() {
    const Value first = first_cached(past_length_);
    const int64_t keys = evicts_ ? capacity_ + key_.size(2) : capacity_;
    AttentionInputs inputs =
        attention_of(query_, cached(PastKey, key_, first, keys),
                     cached(PastValue, value_, first, keys), node_.number("scale", 0));
    inputs.visible = visible(first + count_up(graph_, keys));
    if (node_.optional(Bias)) inputs.bias = bias();
    const int64_t sinks = add_sink(inputs) ? 1 : 0;
    const Attended found = attend(inputs, node_.number("softcap", 0));
    Values outputs{join_heads(found.result),
                   cached(PastKey, key_, first_cached(length_), capacity_),
                   cached(PastValue, value_, first_cached(length_), capacity_)};
    if (const int64_t stage = node_.integer("qk_output", 0); stage != 0) {
      if (evicts_ || (stage != 1 && stage != 2))
        fail("qk_output must be 1 or 2, and is not supported with sliding_window_cache");
      const Value scores =
          stage == 1 ? select(inputs.visible, found.masked, 0) : found.probabilities;
      outputs.push_back(cast(slice(scores, 3, sinks, total()), query_.dtype()));
    }
    return outputs;
  }

 private:
  /// The node's inputs, after the query, key and value.
  enum Place : uint8_t {
    PastKey = 3,
    PastValue,
    LastPositions,
    TotalLength,
    Cosines,
    Sines,
    Positions,
    Bias,
    Sink,
    KeyScale,
    ValueScale,
    QueryNorm,
    KeyNorm,
    QueryLengths
  };

  /// Q, K and V come apart, or packed in that order along the first input's last axis.
  void read_heads() {
    const int64_t heads = node_.integer("num_heads"), groups = node_.integer("kv_num_heads");
    check_shape({heads, groups});
    if (heads == 0 || groups == 0) fail("num_heads and kv_num_heads must be positive");
    if (node_.optional(1) || node_.optional(2)) {
      query_ = split_heads(node_.ranked(0, 3), heads);
      key_ = split_heads(node_.ranked(1, 3), groups);
      value_ = split_heads(node_.shaped(2, node_.input(1).shape()), groups);
      if (key_.size(2) != query_.size(2) && key_.size(2) != 0)
        fail("{} new keys for {} queries are not supported", key_.size(2), query_.size(2));
      return;
    }
    const Value all = split_heads(node_.ranked(0, 3), heads + 2 * groups);
    query_ = slice(all, 1, 0, heads);
    key_ = slice(all, 1, heads, groups);
    value_ = slice(all, 1, heads + groups, groups);
  }

  Value for_each_sample(Place place) const {
    const Value given = node_.input(place);
    if (!is_integer(given.dtype()) || given.size() != query_.size(0)) {
      fail("input {} must have an integer for each of {} samples, but is {} {}", int{place},
           query_.size(0), given.dtype(), given.shape());
    }
    return reshape(cast(given, DType::Int64), {given.size(), 1, 1, 1});
  }

  /// The present cache is as long as the past one or as total_sequence_length, whichever is more.
  /// So a cache either grows by the new tokens, or has room for them and keeps its shape.
  void read_lengths() {
    const int64_t tokens = query_.size(2);
    const int64_t held = node_.optional(PastKey) ? node_.ranked(PastKey, 4).size(2) : 0;
    const Value total = reshape(cast(node_.input(TotalLength), DType::Int64), {});
    // A cache that is still shorter than its window has nothing to evict, and grows.
    evicts_ = node_.flag("sliding_window_cache") && window_ > 0 && held >= window_;
    capacity_ = evicts_ ? held : graph_.known(maximum(total, held)).to_vector<int64_t>()[0];
    check_shape({capacity_});
    if (!evicts_ && capacity_ < tokens)
      fail("total_sequence_length is less than the {} new tokens", tokens);
    length_ = for_each_sample(LastPositions) + 1;
    check_within(length_, 0, static_cast<double>(evicts_ ? kMaxElements : capacity_),
                 "seqlens_k gives a length of {}, which does not fit total_sequence_length");
    Value fresh = minimum(length_, tokens);
    if (node_.optional(QueryLengths)) {
      check_within(fresh = for_each_sample(QueryLengths), 0, static_cast<double>(tokens),
                   "query_seqlens holds {}, which does not fit the new tokens");
    }
    start_ = length_ - fresh;
    past_length_ = key_.size(2) > 0 ? start_ : length_;
    check_within(past_length_, 0, static_cast<double>(evicts_ ? kMaxElements : held),
                 "seqlens_k implies {} past tokens, which the past cache does not hold");
    if (held == 0) start_ = past_length_ = scalar(graph_, DType::Int64, 0);
    is_prompt_ =
        node_.optional(QueryLengths) ? scalar(graph_, DType::Bool, 0) : equal(total, tokens);
  }

  int64_t total() const { return node_.known_integer(TotalLength); }
  Value query_positions() const {
    return with_rank(start_ + count_up(graph_, query_.size(2), DType::Int64, 1), 4);
  }

  /// RMSNorm over each head of Q and K, as in Qwen3.
  void normalize_heads() {
    const double shared = node_.number("qk_norm_epsilon", 1e-6F);
    const auto apply = [&](Value& x, Place scale, const char* epsilon) {
      const Normalization how{{3}, node_.number(epsilon, shared), false};
      if (node_.optional(scale) && x.size() > 0)
        x = normalize(x, node_.shaped(scale, {x.size(3)}), {}, how).y;
    };
    apply(query_, QueryNorm, "q_norm_epsilon");
    apply(key_, KeyNorm, "k_norm_epsilon");
  }

  void rotate_heads() {
    const bool interleaved = node_.flag("rotary_interleaved");
    if (!node_.flag("do_rotary")) return;
    Value positions = squeeze(query_positions(), 3);
    if (node_.optional(Positions)) {
      // A prompt's positions count up from the very first one that is given.
      const Value given = unsqueeze(cast(node_.ranked(Positions, 2), DType::Int64), 1);
      positions = select(is_prompt_, pick(flat(given), 0, 0) + positions, given);
    }
    const Shape& shape = node_.ranked(Cosines, 2).shape();
    positions = checked_indices(positions, shape[0]);
    const Value cosines = gather(node_.input(Cosines), positions, 0),
                sines = gather(node_.shaped(Sines, shape), positions, 0);
    query_ = rotated(query_, cosines, sines, interleaved);
    if (key_.size(2) > 0) key_ = rotated(key_, cosines, sines, interleaved);
  }

  /// The position in the cache's first row, after `length` tokens. A full sliding-window cache
  /// evicts as many tokens at once as leave a whole window for the next query.
  Value first_cached(Value length) const {
    if (!evicts_) return scalar(graph_, DType::Int64, 0);
    const int64_t evicted = capacity_ - window_ + 1;
    return maximum(length - window_, 0) / evicted * evicted;
  }

  /// The keys or values of `count` positions from `first` on, as [batch, heads, count, width]: a
  /// sample's past ones, then the `fresh` ones, and then zeros.
  Value cached(Place place, Value fresh, Value first, int64_t count) const {
    const int64_t tokens = fresh.size(2);
    if (!node_.optional(PastKey) || node_.input(PastKey).size(2) == 0)
      return pad_axis(fresh, 2, 0, count - tokens);
    const int64_t held = node_.input(PastKey).size(2);
    Shape shape = fresh.shape();
    shape[2] = held;
    const Value past = node_.shaped(place, shape);
    const Value position = first + count_up(graph_, count, DType::Int64, 1);
    // In decoding, this is one pass that writes the present cache.
    if (tokens == 1 && count == held && !evicts_)
      return select(position < past_length_, past, select(equal(position, past_length_), fresh, 0));
    shape[2] = 1;
    const Value all = concat({past, fresh, full(graph_, {fresh.dtype(), shape}, 0)}, 2);
    const Value row = select(position < past_length_, position - first_cached(past_length_),
                             held + position - past_length_);
    shape[2] = count;
    return gather_along(all, broadcast_to(clamp(row, 0, held + tokens), shape), 2);
  }

  /// Which `keys` each query sees. A query in the padding sees what its sample's last token does.
  Value visible(Value keys) const {
    if (!node_.flag("causal", true)) {
      if (window_ > 0) fail("local_window_size needs causal attention");
      return keys < length_;
    }
    const Value last = minimum(query_positions(), length_ - 1);
    return window_ > 0 ? logical_and(keys <= last, keys > last - window_) : keys <= last;
  }

  /// attention_bias has a column for each position up to total_sequence_length.
  Value bias() const {
    if (evicts_) fail("attention_bias is not supported with sliding_window_cache");
    const Value given = cast(node_.ranked(Bias, 4), wide(query_.dtype()));
    return pad_axis(given, 3, 0, capacity_ - given.size(3));
  }

  /// An attention sink adds exp(sink) to the softmax's denominator, and a smooth softmax adds 1.
  /// Either is a first key and value of zeros that all queries see, with the sink as its bias.
  bool add_sink(AttentionInputs& inputs) const {
    if (node_.integer("smooth_softmax", 0) != 1 && !node_.optional(Sink)) return false;
    const int64_t heads = query_.size(1), keys = inputs.key.size(2);
    const Value zero = scalar(graph_, wide(query_.dtype()), 0);
    const Value sink = node_.optional(Sink)
                           ? reshape(cast(node_.shaped(Sink, {heads}), zero.dtype()), {heads, 1, 1})
                           : zero;
    inputs.key = pad_axis(inputs.key, 2, 1, 0);
    inputs.value = pad_axis(inputs.value, 2, 1, 0);
    inputs.visible = pad_axis(inputs.visible, 3, 1, 0, 1);
    inputs.bias = select(equal(count_up(graph_, keys + 1), 0), sink,
                         inputs.bias ? pad_axis(inputs.bias, 3, 1, 0) : zero);
    return true;
  }

  Node& node_;
  Graph& graph_;
  int64_t window_;             // How many keys a query sees, with its own. -1 for all.
  Value query_, key_, value_;  // Of the new tokens.
  /// For each sample: its tokens with the new ones, those whose keys come from the past cache, and
  /// the position of its first query.
  Value length_, past_length_, start_;
  Value is_prompt_;
  int64_t capacity_ = 0;  // The rows of the present cache.
  bool evicts_ = false;
};

}  // namespace

void add_group_query_attention(Registry& registry) {
  registry.add("com.microsoft.GroupQueryAttention", "dddddsssssdwssaas",
               [](Node& node) { return GroupQueryAttention(node).results(); });
}

}  // namespace onnxgrad::onnx
