// One quantity for each text, or for each pair of texts, under the mean squared error.
#include <cmath>
#include <numeric>
#include <set>

#include "tasks/text_labels.hpp"

namespace onnxgrad {
namespace {

/// Whole numbers are classes if they are few, or count nearly without gaps from 0 or 1.
bool are_quantities(const TextJob& job) {
  if (job.rows.label_keys().empty()) return false;
  const TextLabels& labels = job.labels();
  if (!labels.are_numbers) return false;
  const std::vector<double> numbers = labels.numbers(job.rows);
  const std::set<double> found(numbers.begin(), numbers.end());
  const double lowest = *found.begin(), highest = *found.rbegin();
  if (std::ranges::any_of(found, [](double x) { return x != std::floor(x); })) return true;
  if (job.model.outputs == 1) return lowest < 0 || highest > 1;
  if (job.model.outputs && lowest >= 0 && highest < static_cast<double>(*job.model.outputs))
    return false;
  return found.size() > 20 &&
         !(lowest >= 0 && lowest <= 1 && highest < 2 * static_cast<double>(found.size()) &&
           numbers.size() >= 3 * found.size());
}

data::Samples read_quantities(const TextJob& job, const data::Wanted& wanted) {
  if (wanted.labels.empty()) return labelled_samples(job, wanted, {}, {});
  return labelled_samples(job, wanted,
                          Tensor::from({job.rows.size()}, job.labels().numbers(job.rows)), {});
}

void measure_errors(const TextModel& model, const data::Loader& loader,
                    const Confusion& /*confusion*/, Metrics& metrics) {
  const std::vector<double> outputs = outputs_for(model, loader).to_vector<double>(),
                            labels = loader.all_labels().to_vector<double>();
  const auto count = static_cast<double>(labels.size());
  const double mean = std::reduce(labels.begin(), labels.end()) / count;
  double absolute = 0, squares = 0, spread = 0;
  for (size_t i = 0; i < labels.size(); ++i) {
    absolute += std::abs(outputs[i] - labels[i]);
    squares += std::pow(outputs[i] - labels[i], 2);
    spread += std::pow(labels[i] - mean, 2);
  }
  metrics["mae"] = absolute / count;
  if (spread > 0) metrics["r2"] = 1 - squares / spread;
}

void predict_quantities(const TextJob& job, std::vector<Prediction>& predictions) {
  if (job.model.outputs != 1) fail("the model has no single output: train it first");
  const std::vector<double> values = outputs_for(job).to_vector<double>();
  for (size_t i = 0; i < values.size(); ++i) predictions[i].emplace_back("value", values[i]);
}

}  // namespace

const Task kRegression{"regression",    {TextModel::Encoder, TextModel::Classifier},
                       are_quantities,  read_quantities,
                       Task::OneNumber, [](const TextModel& /*model*/) { return Loss("mse", {}); },
                       measure_errors,  predict_quantities};

}  // namespace onnxgrad
