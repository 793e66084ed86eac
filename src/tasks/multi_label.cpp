// Any number of classes for each sample, each with its own sigmoid. A row lists its classes, or has
// a 0 or a 1 for each class: as a list, or under a key for each.
#include <cmath>
#include <set>

#include "core/shape.hpp"
#include "data/classes.hpp"
#include "graph/builders.hpp"
#include "tasks/row_labels.hpp"
#include "train/losses/cross_entropy.hpp"

namespace onnxgrad {
namespace {

bool are_indicators(const RowLabels& labels) {
  return std::ranges::all_of(labels.values, [&](const std::vector<std::string>& own) {
    return own.size() > 1 && own.size() == labels.values[0].size() &&
           std::ranges::all_of(own, [](const std::string& x) { return x == "0" || x == "1"; });
  });
}

data::Samples read_label_sets(const RowJob& job, const data::Wanted& wanted) {
  const std::vector<std::string>& known = wanted.preprocessing.classes;
  if (wanted.labels.empty()) return labelled_samples(job, wanted, {}, known);
  RowLabels labels = job.labels();
  std::vector<std::string> names = job.rows.label_keys();
  if (are_indicators(labels)) {
    const size_t width = labels.values[0].size();
    if (names.size() != width) names = known.size() == width ? known : std::vector<std::string>();
    while (names.size() < width) names.push_back(std::to_string(names.size()));
    for (std::vector<std::string>& own : labels.values) {
      const std::vector<std::string> flags = std::exchange(own, {});
      for (size_t i = 0; i < width; ++i) {
        if (flags[i] == "1") own.push_back(names[i]);
      }
    }
  } else if (names.size() > 1) {
    fail("each of the labels {} must be 0 or 1", quoted_list(names));
  } else {
    names.clear();
  }
  // Columns of flags name their classes even if no row has them, and so come first.
  const auto named_columns = std::ssize(names);
  std::vector<int64_t> rows;
  for (int64_t row = 0; row < job.rows.size(); ++row) {
    names.insert(names.end(), labels.values[row].begin(), labels.values[row].end());
    rows.resize(names.size(), row);
  }
  if (names.empty()) fail("no row has a label");
  const auto [classes, positions] =
      label_by_name(names, wanted, [&](int64_t index) { return job.rows.place(rows[index]); });
  if (classes.size() < 2) fail("it needs at least two classes, but has {}", quoted_list(classes));
  const int64_t width = std::max(std::ssize(classes), wanted.outputs.value_or(0));
  const Tensor flags = Tensor::zeros(DType::Float32, {job.rows.size(), width});
  for (int64_t i = named_columns; i < std::ssize(rows); ++i)
    flags.data<float>()[rows[i] * width + positions[i]] = 1;
  return labelled_samples(job, wanted, flags, classes);
}

void observe_label_sets(const Observation& batch, Findings& findings) {
  findings.rank(batch.observed[0], batch.observed[1]);
}

void measure_label_sets(Model::State& /*model*/, const data::Loader& /*loader*/, Findings& findings,
                        Metrics& metrics) {
  std::map<int64_t, ClassCounts> counts;
  for (const Ranked& each : findings.ranked) {
    if (each.hits == 0 && each.score <= 0) continue;
    ClassCounts& own = counts[each.label];
    own.actual += each.hits;
    own.predicted += each.score > 0 ? 1 : 0;
    own.hits += each.score > 0 ? each.hits : 0;
  }
  measure_f1(counts, findings, metrics);
  measure_auc(findings, metrics);
}

ir::Values decode_label_sets(const ir::Values& reads) {
  const ir::Value output = with_final_activation(reads[0]);
  return {cast(sigmoid_operand(output) ? output : sigmoid(widen(output)), DType::Float32)};
}

void predict_label_set(const Answer& answer, Prediction& prediction) {
  std::vector<std::string> labels;
  std::vector<double> scores;
  for (int64_t position = 0; const float score : answer.part(0)) {
    if (score > answer.threshold.value_or(0.5)) {
      labels.push_back(answer.name_of(position));
      scores.push_back(score);
    }
    ++position;
  }
  prediction.emplace_back("label", labels);
  prediction.emplace_back("score", scores);
}

}  // namespace

const Task kMultiLabel{
    .name = "multi-label",
    .has_head = true,
    .kinds = {TextModel::Encoder, TextModel::Classifier},
    .is_likely =
        [](const RowJob& job) {
          return !job.rows.label_keys().empty() && job.labels().are_lists &&
                 !job.labels().are_vectors;
        },
    .read = read_label_sets,
    .loss = [](Model::State& /*model*/) { return Loss("binary_cross_entropy", {}); },
    .observe = observe_label_sets,
    .measure = measure_label_sets,
    .decode = decode_label_sets,
    .predict = predict_label_set,
    .predict_rightly =
        [](const Answer& answer, Prediction& prediction) {
          predict_label_set(answer, prediction);
          prediction.pop_back();
        }};

}  // namespace onnxgrad
