// Flattens nested sums of losses into one list of weighted terms.
#include "train/losses/objective.hpp"

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"

namespace onnxgrad {

Objective::Objective(const Loss& loss, const onnx::GraphProto& graph)
    : is_sum_(loss.name == "sum") {
  if (loss.name != "none") add(loss, 1, graph);
}

void Objective::add(const Loss& loss, double factor, const onnx::GraphProto& graph) {
  if (!std::isfinite(factor)) fail("the weight of a loss must be finite, but is {}", factor);
  if (loss.name == "sum") {
    if (loss.terms.empty()) fail("the list of losses is empty");
    for (const WeightedLoss& each : loss.terms) add(each.loss, factor * each.weight, graph);
    return;
  }
  if (loss.name == "none") fail("each entry in a list of losses needs a loss");
  const LossTerm& term = terms_.emplace_back(loss, graph);
  factors_.push_back(factor);
  for (const auto& [all, own] :
       {std::pair(&reads_, &term.reads()), std::pair(&keys_, &term.keys())}) {
    for (const std::string& name : *own) {
      if (!contains(*all, name)) all->push_back(name);
    }
  }
}

Loss Objective::loss() const {
  if (!is_sum_) return terms_.empty() ? Loss(NoLoss()) : terms_[0].loss();
  LossSum sum;
  for (size_t i = 0; i < terms_.size(); ++i) sum.push_back({factors_[i], terms_[i].loss()});
  return sum;
}

const LossTerm* Objective::judged() const {
  for (const LossTerm& term : terms_) {
    if (term.labels() == LossKind::Classes || term.labels() == LossKind::Quantities) return &term;
  }
  return nullptr;
}

std::vector<Score> Objective::build(onnx::Lowering& lowering, std::span<const ir::Value> given,
                                    int64_t samples, ir::Value random_key,
                                    const LabelEvidence& evidence) {
  std::vector<Score> scores;
  for (LossTerm& term : terms_) {
    ir::Values read, own;
    for (const std::string& name : term.reads()) read.push_back(lowering.value(name));
    for (const std::string& key : term.keys())
      own.push_back(given[std::ranges::find(keys_, key) - keys_.begin()]);
    // The model's classes belong to one output, so only the terms that read it get them.
    const bool has_them = judged() != nullptr && term.reads() == judged()->reads();
    scores.push_back(term.build(read, own, samples, random_key,
                                has_them ? evidence : LabelEvidence{evidence.labels, {}}));
  }
  return scores;
}

}  // namespace onnxgrad
