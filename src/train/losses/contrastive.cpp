// Two samples are partners if their labels are equal. Let S = cosines / temperature, of shape
// [samples, samples] and with its diagonal masked out. Sample i's loss is the mean of
// -log_softmax(S[i])[p] over its partners p. The result is the mean over samples that have a
// partner.
#include "train/losses/contrastive.hpp"

#include <cmath>

#include "core/fail.hpp"
#include "graph/builders.hpp"

namespace onnxgrad {
namespace {

using namespace ir;

/// Pools the output to [samples, features]. Texts are [samples, positions, features], and images
/// are channels-first.
Value pooled(const OptionValues& options, Value x, Value mask) {
  if (x.rank() < 2) fail("the output {} has no vector for each sample", x.shape());
  if (x.rank() == 2) return x;
  if (x.rank() > 3) x = transpose_matrix(join_axes(x, 2, x.rank() - 2));
  if (options.text("pooling") == "cls") return pick(x, 1, 0);
  if (!mask || mask.shape() != Shape{x.size(0), x.size(1)}) return squeeze(mean(x, {1}), 1);
  const Value seen = unsqueeze(cast(mask, x.dtype()), 2);
  return squeeze(sum(x * seen, {1}) / maximum(sum(seen, {1}), 1e-9), 1);
}

}  // namespace

Score contrastive_score(const LossInputs& given) {
  const OptionValues& options = given.options;
  const Value x = pooled(options, widen(given.output), given.attention_mask), labels = given.labels;
  const int64_t samples = x.size(0);
  if (labels.size() != samples)
    fail("it needs one label for each of {} samples, but the labels have the shape {}", samples,
         labels.shape());
  const Value unit = x / maximum(root_of_sum(sum(square(x), {1}), 2), 1e-12);
  const Value cosines = matmul(unit, transpose_matrix(unit));
  const Value itself = equal(iota_along(cosines, 0), iota_along(cosines, 1));
  const Value partners = logical_and(
      equal(reshape(labels, {samples, 1}), reshape(labels, {1, samples})), logical_not(itself));
  const Value log_probabilities =
      log_softmax(select(itself, -1e30, widen(cosines) / options.number("temperature")), 1);
  const Value counts = sum(cast(partners, log_probabilities.dtype()), {1});
  const Value anchors = sum_all(cast(counts > 0, log_probabilities.dtype()));
  const Value losses = -sum(select(partners, log_probabilities, 0), {1}) / maximum(counts, 1);
  return {sum_all(losses) / maximum(anchors, 1), anchors, {}, {}};
}

}  // namespace onnxgrad
