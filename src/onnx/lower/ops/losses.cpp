// Losses that the graph itself computes.
#include "graph/builders/labels.hpp"
#include "onnx/lower/node.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

/// `loss_of` gets the scores with the classes last, and the labels.
template <class LossOf>
Value class_loss(Node& node, const LossOf& loss_of) {
  const Value scores = move_axis(node.input(0), 1, -1);
  if (!std::ranges::equal(node.input(1).shape(),
                          std::span(scores.shape()).first(scores.rank() - 1))) {
    fail("the labels {} do not fit the scores {}", node.input(1).shape(), node.input(0).shape());
  }
  std::optional<int64_t> ignored;
  if (node.proto().find("ignore_index") != nullptr) ignored = node.integer("ignore_index");
  const Labels labels = checked_labels(node.input(1), scores.size(-1), ignored, node.optional(2),
                                       wide(scores.dtype()));
  Value loss = labels.weigh(widen(loss_of(scores, labels.classes)));
  const size_t reduction = node.choice("reduction", {"mean", "sum", "none"});
  if (reduction < 2) loss = sum_all(loss);
  return cast(reduction == 0 ? loss / sum_all(labels.weights) : loss, scores.dtype());
}

Values softmax_cross_entropy(Node& node) {
  const auto loss_of = [](Value logits, Value labels) {
    return cross_entropy(logits, labels).loss;
  };
  return {class_loss(node, loss_of), log_softmax(node.input(0), 1)};
}

Value negative_log_likelihood(Node& node) {
  return class_loss(node, [](Value scores, Value labels) {
    return -squeeze(gather_along(scores, unsqueeze(labels, -1), scores.rank() - 1), -1);
  });
}

}  // namespace

void add_losses(Registry& registry) {
  registry.add("SoftmaxCrossEntropyLoss", "ds", softmax_cross_entropy);
  registry.add("NegativeLogLikelihoodLoss", "ds", negative_log_likelihood);
}

}  // namespace onnxgrad::onnx
