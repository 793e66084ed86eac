// One or several quantities for each sample, under the mean squared error.
#include <cmath>
#include <set>

#include "graph/builders.hpp"
#include "tasks/row_labels.hpp"

namespace onnxgrad {
namespace {

/// Whole numbers are classes if they are few, or count nearly without gaps from 0 or 1.
bool are_quantities(const RowJob& job) {
  if (job.rows.label_keys().empty()) return false;
  const RowLabels& labels = job.labels();
  if (!labels.are_numbers) return labels.are_vectors;
  const std::vector<double> numbers = labels.numbers(job.rows);
  const std::set<double> found(numbers.begin(), numbers.end());
  const double lowest = *found.begin(), highest = *found.rbegin();
  if (std::ranges::any_of(found, [](double x) { return x != std::floor(x); })) return true;
  if (job.outputs == 1) return lowest < 0 || highest > 1;
  // An image model's own classes are too many to be evidence.
  if (job.text_model != nullptr && job.outputs && lowest >= 0 &&
      highest < static_cast<double>(*job.outputs))
    return false;
  return found.size() > 20 &&
         !(lowest >= 0 && lowest <= 1 && highest < 2 * static_cast<double>(found.size()) &&
           numbers.size() >= 3 * found.size());
}

data::Samples read_quantities(const RowJob& job, const data::Wanted& wanted) {
  if (wanted.labels.empty()) return labelled_samples(job, wanted, {}, {});
  const std::vector<double> numbers = job.labels().numbers(job.rows);
  const int64_t rows = job.rows.size(), columns = std::ssize(numbers) / rows;
  data::Samples samples = labelled_samples(
      job, wanted, Tensor::from(columns > 1 ? Shape{rows, columns} : Shape{rows}, numbers), {});
  samples.quantities = columns;
  return samples;
}

/// What is added up for each column.
enum ErrorSum : uint8_t {
  Count,
  AbsoluteErrors,
  SquaredErrors,
  Targets,
  SquaredTargets,
  ErrorSums
};

void observe_errors(const Observation& batch, Findings& findings) {
  const int64_t columns = batch.observed[0].shape()[1];
  const float *outputs = batch.observed[0].data<float>(),
              *targets = batch.observed[1].data<float>();
  findings.sums.resize(std::max<size_t>(findings.sums.size(), columns * ErrorSums));
  for (int64_t i = 0, count = batch.observed[0].size(); i < count; ++i) {
    const double target = targets[i], error = outputs[i] - target;
    double* sum = &findings.sums[i % columns * ErrorSums];
    for (const double value : {1.0, std::abs(error), error * error, target, target * target})
      *sum++ += value;
  }
}

/// Each is the mean over the columns. R^2 leaves out any whose target never varies.
void measure_errors(Model::State& /*model*/, const data::Loader& /*loader*/, Findings& findings,
                    Metrics& metrics) {
  const size_t columns = findings.sums.size() / ErrorSums;
  double explained = 0, varying = 0;
  for (size_t column = 0; column < columns; ++column) {
    const double* sums = &findings.sums[column * ErrorSums];
    metrics["mae"] += sums[AbsoluteErrors] / sums[Count] / static_cast<double>(columns);
    const double spread = sums[SquaredTargets] - sums[Targets] * sums[Targets] / sums[Count];
    if (spread <= 1e-13 * sums[SquaredTargets]) continue;
    explained += 1 - sums[SquaredErrors] / spread;
    ++varying;
  }
  if (varying > 0) metrics["r2"] = explained / varying;
}

void predict_quantities(const Answer& answer, Prediction& prediction) {
  const std::span<const float> values = answer.part(0);
  prediction.emplace_back("value", values.size() == 1
                                       ? PredictedValue(values[0])
                                       : std::vector<double>(values.begin(), values.end()));
}

}  // namespace

const Task kRegression{
    .name = "regression",
    .has_head = true,
    .kinds = {TextModel::Encoder, TextModel::Classifier},
    .is_likely = are_quantities,
    .read = read_quantities,
    .loss = [](Model::State& /*model*/) { return Loss("mse", {}); },
    .observe = observe_errors,
    .measure = measure_errors,
    .decode = [](const ir::Values& reads) { return ir::Values{cast(reads[0], DType::Float32)}; },
    .predict = predict_quantities,
    .predict_rightly = predict_quantities};

}  // namespace onnxgrad
