// Lists the tokens of a batch that a step has to compute. See passes/token_packing.hpp.
#pragma once

#include "train/feed.hpp"

namespace onnxgrad {

/// What a model's results are known not to depend on.
enum class Independence : uint8_t {
  Unknown,
  OfPadding,
  OfLaterTokens,  // So texts that start alike have equal values there, and padding is never seen.
};

/// Adds a TokenList's three arrays for the tokens that are needed, and three more for the labelled
/// ones if `labels` is defined. `ids` and `mask` are [batch, positions], with padding on the right.
/// The mask may be undefined.
void add_token_lists(Feed& feed, Independence independence, const Tensor& ids, const Tensor& mask,
                     const Tensor& labels, int64_t ignore_index);

}  // namespace onnxgrad
