// One class for each text, or for each pair of texts.
#include <cmath>
#include <set>

#include "core/shape.hpp"
#include "core/text.hpp"
#include "data/classes.hpp"
#include "tasks/text_labels.hpp"

namespace onnxgrad {
namespace {

/// Numbers are positions among a classifier's outputs, unless its classes are numbers themselves.
bool are_output_positions(const TextModel& model, const std::vector<double>& numbers,
                          const std::vector<std::string>& known) {
  const auto is_position = [&](double x) {
    return x >= 0 && x < static_cast<double>(std::max<int64_t>(*model.outputs, 2)) &&
           x == std::floor(x);
  };
  return model.outputs && data::class_values(known).empty() &&
         std::ranges::all_of(numbers, is_position);
}

data::Samples read_classes(const TextJob& job, const data::Wanted& wanted) {
  const std::vector<std::string>& known = wanted.preprocessing.classes;
  if (wanted.labels.empty()) return labelled_samples(job, wanted, {}, known);
  const TextLabels& labels = job.labels();
  const int64_t count = job.rows.size();
  if (labels.are_lists) fail("its labels are lists, which need the task multi-label");
  if (labels.are_numbers) {
    const std::vector<double> numbers = labels.numbers(job.rows);
    if (are_output_positions(job.model, numbers, known))
      return labelled_samples(job, wanted, Tensor::from({count}, numbers).astype(DType::Int64),
                              known);
  }
  std::vector<std::string> names;
  std::map<std::string, int64_t> first_rows;  // By the name in lower case.
  for (int64_t row = 0; row < count; ++row) {
    const std::string& name = labels.values[row][0];
    const int64_t first = first_rows.emplace(lowercase(name), row).first->second;
    const std::string& other = labels.values[first][0];
    if (other != name)
      fail("{}: \"{}\" differs only in case from \"{}\" in {}: spell each class one way",
           job.rows.place(row), name, other, job.rows.place(first));
    if (first != row) continue;
    if (!wanted.is_training && !known.empty())
      within(job.rows.place(row), [&] { data::classes_for({name}, wanted); });
    names.push_back(name);
  }
  if (count >= 20 && 10 * std::ssize(names) > 8 * count)
    fail("nearly each row has its own \"{}\", so those are no classes", job.rows.label_keys()[0]);
  const std::vector<std::string> classes = data::classes_for(names, wanted);
  if (classes.size() < 2)
    fail("all rows have the class \"{}\", so there is nothing to tell apart", names[0]);
  std::map<std::string_view, int64_t> by_name;
  for (const int64_t value : data::labels_of(classes))
    by_name.emplace(classes[by_name.size()], value);
  std::vector<int64_t> values;
  for (const std::vector<std::string>& own : labels.values) values.push_back(by_name.at(own[0]));
  data::Samples samples = labelled_samples(job, wanted, Tensor::from({count}, values), classes);
  samples.has_named_labels = !labels.are_numbers;
  return samples;
}

/// The mean F1 score over the classes that occur, as labels or as predictions.
void measure_macro_f1(const TextModel& /*model*/, const data::Loader& /*loader*/,
                      const Confusion& confusion, Metrics& metrics) {
  std::map<int64_t, std::pair<double, double>> counts;  // Twice the hits, and all mentions.
  for (const auto& [classes, count] : confusion) {
    for (const int64_t each : {classes.first, classes.second}) {
      counts[each].first += classes.first == classes.second ? static_cast<double>(count) : 0;
      counts[each].second += static_cast<double>(count);
    }
  }
  for (const auto& [each, own] : counts)
    metrics["f1"] += own.first / own.second / static_cast<double>(counts.size());
}

void predict_classes(const TextJob& job, std::vector<Prediction>& predictions) {
  const std::vector<std::string> names =
      names_of_classes(job.model, std::max<int64_t>(job.model.outputs.value_or(0), 2));
  const Tensor all = outputs_for(job);
  const int64_t width = all.shape()[1];
  const float* row = all.data<float>();
  for (Prediction& prediction : predictions) {
    std::vector<double> logits(row, row + width);
    row += width;
    if (width == 1) logits.insert(logits.begin(), 0);  // A sigmoid is a softmax against 0.
    const auto best = std::ranges::max_element(logits);
    double total = 0;
    for (const double logit : logits) total += std::exp(logit - *best);
    const auto position = static_cast<size_t>(best - logits.begin());
    prediction.emplace_back("label",
                            position < names.size() ? names[position] : std::to_string(position));
    prediction.emplace_back("score", 1 / total);
  }
}

}  // namespace

const Task kClassification{"classification",
                           {TextModel::Encoder, TextModel::Classifier},
                           [](const TextJob& job) { return !job.rows.label_keys().empty(); },
                           read_classes,
                           Task::ForEachClass,
                           [](const TextModel& model) {
                             return Loss(
                                 model.outputs == 1 ? "binary_cross_entropy" : "cross_entropy", {});
                           },
                           measure_macro_f1,
                           predict_classes};

}  // namespace onnxgrad
