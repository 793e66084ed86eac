// A model as the text tasks see it: what kind it is, its tokenizer, and its special tokens.
#pragma once

#include "data/text/token_samples.hpp"
#include "data/text/tokenizer_state.hpp"
#include "train/folder/model_folder.hpp"
#include "train/model_state.hpp"

namespace onnxgrad {

struct TextModel {
  enum Kind : uint8_t {
    Decoder,         // Its output has a logit for each token of the vocabulary, at each position.
    EncoderDecoder,  // Likewise, for the decoder's positions.
    Encoder,         // Its output is features.
    Classifier,      // Its output is a few numbers for each text.
  };

  /// The caller must not hold the model's mutex.
  explicit TextModel(Model::State& state);

  /// Such as "a language model", for messages.
  const char* description() const;

  /// The most tokens of a sample: `given`, or else `usual`, as far as the model can take them.
  int64_t max_length(std::optional<int64_t> given, int64_t usual) const;
  /// One text or a pair, with its special tokens.
  data::Encoding encode(std::string_view text, std::optional<std::string_view> pair,
                        int64_t max_length) const;
  /// A decoder's first tokens for a text: with those that the tokenizer puts before it, but
  /// without one that ends it.
  std::vector<int64_t> encode_start(std::string_view text) const;

  Model::State& model;
  Tokenizer handle;
  const Tokenizer::State& tokenizer;
  const TextSettings& settings;
  Kind kind = Encoder;
  std::string output;              // The one that a task reads.
  bool is_pooled = false;          // An encoder's output has one vector for each text.
  std::optional<int64_t> outputs;  // Of a classifier, for each text.
  data::Padding padding;
  std::vector<int64_t> end_ids;      // Any of them ends a reply. The first is the one to learn.
  std::optional<int64_t> positions;  // The most that the model can take.
};

/// Whether it takes token ids.
bool takes_tokens(const Model::State& model);

}  // namespace onnxgrad
