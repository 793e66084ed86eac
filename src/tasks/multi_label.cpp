// Any number of classes for each text, each with its own sigmoid. A row lists its classes, or has a
// 0 or a 1 for each class: as a list, or under a key for each.
#include <cmath>
#include <set>

#include "core/shape.hpp"
#include "data/classes.hpp"
#include "tasks/text_labels.hpp"

namespace onnxgrad {
namespace {

bool are_indicators(const TextLabels& labels) {
  return std::ranges::all_of(labels.values, [&](const std::vector<std::string>& own) {
    return own.size() > 1 && own.size() == labels.values[0].size() &&
           std::ranges::all_of(own, [](const std::string& x) { return x == "0" || x == "1"; });
  });
}

data::Samples read_label_sets(const TextJob& job, const data::Wanted& wanted) {
  const std::vector<std::string>& known = wanted.preprocessing.classes;
  if (wanted.labels.empty()) return labelled_samples(job, wanted, {}, known);
  TextLabels labels = job.labels();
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
    std::set<std::string> found;
    for (const std::vector<std::string>& own : labels.values) found.insert(own.begin(), own.end());
    names.assign(found.begin(), found.end());
  }
  const std::vector<std::string> classes = data::classes_for(names, wanted);
  if (classes.size() < 2) fail("it needs at least two classes, but has {}", quoted_list(classes));
  std::map<std::string_view, int64_t> columns;
  for (const std::string& name : classes) columns.emplace(name, columns.size());
  const int64_t width = std::max(std::ssize(classes), wanted.outputs.value_or(0));
  const Tensor flags = Tensor::zeros(DType::Float32, {job.rows.size(), width});
  for (int64_t row = 0; row < job.rows.size(); ++row) {
    for (const std::string& name : labels.values[row])
      flags.data<float>()[row * width + columns.at(name)] = 1;
  }
  return labelled_samples(job, wanted, flags, classes);
}

/// The mean F1 score over the classes that occur, as labels or as predictions.
void measure_label_sets(const TextModel& model, const data::Loader& loader,
                        const Confusion& /*confusion*/, Metrics& metrics) {
  const Tensor logits = outputs_for(model, loader), flags = loader.all_labels();
  const int64_t width = logits.shape()[1];
  double total = 0, classes = 0;
  for (int64_t column = 0; column < width; ++column) {
    double hits = 0, mentions = 0;
    for (int64_t at = column; at < logits.size(); at += width) {
      const double predicted = logits.data<float>()[at] > 0 ? 1 : 0,
                   actual = flags.data<float>()[at];
      hits += predicted * actual;
      mentions += predicted + actual;
    }
    total += mentions > 0 ? 2 * hits / mentions : 0;
    classes += mentions > 0 ? 1 : 0;
  }
  if (classes > 0) metrics["f1"] = total / classes;
}

void predict_label_sets(const TextJob& job, std::vector<Prediction>& predictions) {
  const Tensor all = outputs_for(job);
  const std::vector<std::string> names = names_of_classes(job.model, all.shape()[1]);
  const float* logit = all.data<float>();
  for (Prediction& prediction : predictions) {
    std::vector<std::string> labels;
    std::vector<double> scores;
    for (int64_t column = 0; column < all.shape()[1]; ++column, ++logit) {
      if (!(*logit > 0)) continue;
      labels.push_back(names[column]);
      scores.push_back(1 / (1 + std::exp(-*logit)));
    }
    prediction.emplace_back("label", labels);
    prediction.emplace_back("score", scores);
  }
}

}  // namespace

const Task kMultiLabel{
    "multi-label",
    {TextModel::Encoder, TextModel::Classifier},
    [](const TextJob& job) { return !job.rows.label_keys().empty() && job.labels().are_lists; },
    read_label_sets,
    Task::ForEachClass,
    [](const TextModel& /*model*/) { return Loss("binary_cross_entropy", {}); },
    measure_label_sets,
    predict_label_sets};

}  // namespace onnxgrad
