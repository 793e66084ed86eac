// One class for each sample.
#include <cmath>
#include <set>

#include "core/shape.hpp"
#include "data/classes.hpp"
#include "graph/builders.hpp"
#include "tasks/row_labels.hpp"
#include "train/losses/cross_entropy.hpp"
#include "train/preprocessing.hpp"

namespace onnxgrad {
namespace {

/// Numbers are positions among a classifier's outputs, unless its classes are numbers themselves.
bool are_output_positions(const RowJob& job, const std::vector<double>& numbers,
                          const std::vector<std::string>& known) {
  const int64_t outputs = std::max<int64_t>(job.outputs.value_or(0), 2);
  const auto is_position = [&](double x) {
    return x >= 0 && x < static_cast<double>(outputs) && x == std::floor(x);
  };
  // A few labels are not those of an image model's own thousand classes.
  const bool is_other_set = job.text_model == nullptr &&
                            4 * (std::ranges::max(numbers) + 1) < static_cast<double>(outputs);
  return job.outputs && !is_other_set && data::class_values(known).empty() &&
         std::ranges::all_of(numbers, is_position);
}

data::Samples read_classes(const RowJob& job, const data::Wanted& wanted) {
  const std::vector<std::string>& known = wanted.preprocessing.classes;
  if (wanted.labels.empty()) return labelled_samples(job, wanted, {}, known);
  const RowLabels& labels = job.labels();
  const int64_t count = job.rows.size();
  if (labels.are_lists) fail("its labels are lists, which need the task multi-label");
  if (labels.are_numbers) {
    const std::vector<double> numbers = labels.numbers(job.rows);
    if (are_output_positions(job, numbers, known))
      return labelled_samples(job, wanted, Tensor::from({count}, numbers).astype(DType::Int64),
                              known);
  }
  std::vector<std::string> names;
  for (const std::vector<std::string>& own : labels.values) {
    if (own.empty()) fail("{}: the label is missing", job.rows.place(std::ssize(names)));
    names.push_back(own[0]);
  }
  if (count >= 20 &&
      10 * std::ssize(std::set<std::string_view>(names.begin(), names.end())) > 8 * count)
    fail("nearly each row has its own \"{}\", so those are no classes", job.rows.label_keys()[0]);
  const data::NamedLabels named =
      label_by_name(names, wanted, [&](int64_t row) { return job.rows.place(row); });
  if (named.classes.size() < 2)
    fail("all rows have the class \"{}\", so there is nothing to tell apart", names[0]);
  data::Samples samples = labelled_samples(job, wanted, named.labels(), named.classes);
  samples.has_named_labels = !labels.are_numbers;
  return samples;
}

Loss classification_loss(Model::State& model) {
  return Loss(model.use([&] { return outputs_per_sample(model, ""); }) == 1 ? "binary_cross_entropy"
                                                                            : "cross_entropy",
              {});
}

void observe_classes(const Observation& batch, Findings& findings) {
  findings.count_pairs<int64_t>(
      {batch.actual.data<int64_t>(), static_cast<size_t>(batch.actual.size())},
      batch.predicted.data<int64_t>());
  if (!batch.observed.empty()) findings.rank(batch.observed[0], batch.observed[1]);
}

void measure_classes(Model::State& /*model*/, const data::Loader& /*loader*/, Findings& findings,
                     Metrics& metrics) {
  measure_f1(class_counts(findings.confusion), findings, metrics);
  measure_auc(findings, metrics);
}

/// The likeliest class, and its probability.
ir::Values decode_classes(const ir::Values& reads) {
  const ir::Value output = reads[0].rank() < 2 ? reshape(reads[0], {reads[0].size(), 1}) : reads[0];
  ir::Value logits = class_logits(output, 1);
  if (logits.size() != logits.size(0) * logits.size(-1))
    fail("its output is {}, which has no one class for each sample. For that as it is, use run",
         output.shape());
  logits = reshape(logits, {logits.size(0), logits.size(-1)});
  return {arg_reduce(ir::Combiner::Max, logits, 1),
          cast(reduce(ir::Combiner::Max, softmax(logits, 1), {1}), DType::Float32)};
}

void predict_class(const Answer& answer, Prediction& prediction) {
  prediction.emplace_back("label", answer.name_of(answer.part<int64_t>(0)[0]));
  prediction.emplace_back("score", answer.part(1)[0]);
}

void predict_right_class(const Answer& answer, Prediction& prediction) {
  const std::span<const float> label = answer.part(0);
  const int64_t own =
      label.size() > 1 ? std::ranges::max_element(label) - label.begin() : std::llround(label[0]);
  const bool is_position =
      own >= 0 && (label.size() > 1 || data::class_values(answer.classes).empty());
  prediction.emplace_back("label", is_position ? answer.name_of(own) : std::to_string(own));
}

}  // namespace

const Task kClassification{
    .name = "classification",
    .has_head = true,
    .kinds = {TextModel::Encoder, TextModel::Classifier},
    .is_likely = [](const RowJob& job) { return !job.rows.label_keys().empty(); },
    .read = read_classes,
    .loss = classification_loss,
    .observe = observe_classes,
    .measure = measure_classes,
    .decode = decode_classes,
    .predict = predict_class,
    .predict_rightly = predict_right_class};

}  // namespace onnxgrad
