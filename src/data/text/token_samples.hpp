// Tokenized samples as padded batches. Each new shape of a batch costs a compile, so lengths are
// rounded up to a few buckets, which are chosen to suit the data.
#pragma once

#include "data/samples.hpp"
#include "data/tokenizer/pipeline.hpp"

namespace onnxgrad::data {

constexpr int64_t kNoTarget = -100;  // As in PyTorch.

struct TokenSample {
  /// One, or each text of a pair or triplet that is embedded by itself. A batch has the first text
  /// of each sample, then the second of each, and so on.
  std::vector<Encoding> texts;
  std::vector<int64_t> decoder_ids{};
  /// The token to predict at each position of the decoder, or else of the text, or kNoTarget.
  std::vector<int64_t> targets{};
};

struct Padding {
  int64_t id = 0;
  std::optional<int64_t> fixed_length{};  // If the model takes no other.
};

/// The labels of a batch are the samples' targets, or else their rows of `labels`, if that is
/// defined. The summary says how many tokens there are, and how many samples were cut.
Samples samples_of_tokens(std::vector<TokenSample> all, const Tensor& labels,
                          const Padding& padding, const Wanted& wanted);

/// The tokens of a batch that are not padding.
int64_t tokens_in(const Tensors& batch);

}  // namespace onnxgrad::data
