// Tensors of which each replica keeps only its own range, as in ZeRO stage 3.
//
// Whoever uses such a tensor fetches the other ranges from their owners, who answer whenever they
// poll: between launches, and in every wait. That is no collective, so replicas may run different
// programs, and one alone may write the model. But a barrier must separate writing from reading.
#pragma once

#include "runtime/exchange.hpp"

namespace onnxgrad {

/// Shards each pageable tensor at its edges, unless it is so already. All must have the same
/// elements, and call this together. Returns whether anything has changed.
bool shard(Replicas& replicas, const std::vector<std::pair<Tensor, Edges>>& tensors);

}  // namespace onnxgrad
