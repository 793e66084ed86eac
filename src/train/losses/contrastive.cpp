// Cosines are divided by a temperature, and then act as logits.
#include "train/losses/contrastive.hpp"

#include <cmath>

#include "core/fail.hpp"
#include "graph/builders.hpp"

namespace onnxgrad {
namespace {

using namespace ir;

/// CoSENT (Su, 2022): log(1 + the sum of exp(c[i] - c[j]) over all i whose score is below j's).
Score ranked_by_scores(Value cosines, Value scores) {
  const int64_t count = scores.size();
  const auto differences = [&](Value x) { return reshape(x, {count, 1}) - reshape(x, {1, count}); };
  const Value terms =
      select(differences(cast(scores, DType::Float64)) < 0, differences(cosines), -1e30);
  const Value logits = pad_axis(reshape(terms, {1, count * count}), 1, 1, 0);
  return {-sum_all(pick(log_softmax(logits, 1), 1, 0)),
          scalar(scores.graph(), DType::Float64, static_cast<double>(count)),
          {},
          {}};
}

/// In-batch negatives (Henderson et al., 2017): each of B anchors must pick its own positive from
/// `cosines` [B, candidates], whose first B candidates are the positives. A candidate is hidden if
/// it repeats the anchor or its positive, or is the positive of an equal anchor.
Score ranked_in_batch(Value cosines, Value numbers) {
  const int64_t count = numbers.size(0), others = numbers.size(1) - 1;
  const Value anchor = slice(numbers, 1, 0, 1), positive = slice(numbers, 1, 1, 1),
              candidate =
                  reshape(transpose_matrix(slice(numbers, 1, 1, others)), {1, count * others});
  const Value is_sibling = pad_axis(cast(equal(anchor, transpose_matrix(anchor)), DType::Float32),
                                    1, 0, count * (others - 1)) > 0;
  const Value is_own = equal(iota_along(cosines, 0), iota_along(cosines, 1));
  const Value is_repeat =
      logical_or(is_sibling, logical_or(equal(candidate, anchor), equal(candidate, positive)));
  const Value logits = select(logical_and(is_repeat, logical_not(is_own)), -1e30, cosines);
  return {-sum_all(select(is_own, log_softmax(logits, 1), 0)) / static_cast<double>(count),
          scalar(numbers.graph(), DType::Float64, static_cast<double>(count)),
          {},
          {}};
}

}  // namespace

Value pooled(const std::string& pooling, Value x, Value mask) {
  if (x.rank() < 2) fail("the output {} has no vector for each sample", x.shape());
  x = widen(x);
  if (x.rank() == 2) return x;
  if (x.rank() > 3) x = transpose_matrix(join_axes(x, 2, x.rank() - 2));
  if (pooling == "cls") return pick(x, 1, 0);
  if (!mask || mask.shape() != Shape{x.size(0), x.size(1)})
    return pooling == "last" ? pick(x, 1, x.size(1) - 1) : squeeze(mean(x, {1}), 1);
  if (pooling == "last") {
    const Value places = select(mask > 0, iota_along(mask, 1), -1);
    mask = equal(places, reduce(Combiner::Max, places, {1}));
  }
  const Value seen = unsqueeze(cast(mask, x.dtype()), 2);
  return squeeze(sum(x * seen, {1}) / maximum(sum(seen, {1}), 1e-9), 1);
}

Value unit_vectors(Value x) { return x / maximum(root_of_sum(sum(square(x), {1}), 2), 1e-12); }

Score ranking_score(const LossInputs& given) {
  const Value labels = given.labels,
              unit = unit_vectors(pooled(given.options.text("pooling"), given.output,
                                         given.others.empty() ? Value() : given.others[0]));
  const int64_t count = labels.rank() > 0 ? labels.size(0) : 0,
                texts = labels.rank() == 2 ? labels.size(1) : 2;
  if (count == 0 || labels.rank() > 2 || texts < 2 || unit.size(0) != count * texts)
    fail("labels of the shape {} do not fit {} texts", labels.shape(), unit.size(0));
  const Value first = slice(unit, 0, 0, count), rest = slice(unit, 0, count, count * (texts - 1));
  const double temperature = given.options.number("temperature");
  if (labels.rank() == 1) return ranked_by_scores(sum(first * rest, {1}) / temperature, labels);
  return ranked_in_batch(widen(matmul(first, transpose_matrix(rest))) / temperature, labels);
}

// Two samples are partners if their labels are equal. Let S = cosines / temperature, of shape
// [samples, samples] and with its diagonal masked out. Sample i's loss is the mean of
// -log_softmax(S[i])[p] over its partners p. The result is the mean over samples that have a
// partner.
Score contrastive_score(const LossInputs& given) {
  const OptionValues& options = given.options;
  const Value x = pooled(options.text("pooling"), given.output,
                         given.others.empty() ? Value() : given.others[0]),
              labels = given.labels;
  const int64_t samples = x.size(0);
  if (labels.size() != samples)
    fail("it needs one label for each of {} samples, but the labels have the shape {}", samples,
         labels.shape());
  const Value unit = unit_vectors(x);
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
