// The inputs of a transformer that follow from its others, so that a batch may leave them out.
#pragma once

#include "train/model_state.hpp"

namespace onnxgrad {

/// Whether one of a graph's inputs or outputs has that name.
bool declares(const std::vector<ValueInfo>& all, std::string_view name);

/// If `input` is a key-value cache, mostly [batch, heads, positions, head size]: its axis of
/// positions.
std::optional<int> cache_axis(const ValueInfo& input);
bool has_cache(const Model::State& model);
/// A cross-attention cache holds the encoder's keys and values, so it does not grow with each
/// token.
bool is_cross_attention_cache(const std::string& name);

/// An empty cache, `position_ids`, `cache_position`, `token_type_ids`, `use_cache_branch` or
/// `logits_to_keep`. Undefined for any other input.
Tensor implied_input(const Model::State& model, const ValueInfo& input, const Tensors& batch,
                     int64_t samples);

/// For an encoder-decoder model whose batch has labels but no `decoder_input_ids`: the batch with
/// those, which are a start token and then the labels, one position late. Otherwise nothing.
std::optional<Tensors> with_decoder_inputs(const Model::State& model, const Tensors& batch,
                                           const std::string& labels_key);

}  // namespace onnxgrad
