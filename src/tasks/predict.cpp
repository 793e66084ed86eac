// Model::predict: runs a model over any data, and lets its task turn the outputs into answers.
#include "core/batch_axis.hpp"
#include "core/interrupt.hpp"
#include "core/shape.hpp"
#include "graph/builders.hpp"
#include "options/schema.hpp"
#include "tasks/reading.hpp"
#include "train/defaults/pixels.hpp"
#include "train/inference.hpp"
#include "train/losses/loss_term.hpp"
#include "train/preprocessing.hpp"

namespace onnxgrad {
namespace {

/// A batch has about so many input elements, and a token counts for as many as its embedding has.
constexpr int64_t kElementsOfBatch = int64_t{1} << 21, kElementsOfToken = 512, kLargestBatch = 1024;

int64_t batch_size_for(const data::Loader& loader) {
  int64_t elements = 1;
  for (const auto& [name, tensor] : loader.largest_sample(1)) {
    if (tensor.defined())
      elements =
          std::max(elements, tensor.size() * (name.ends_with("_ids") ? kElementsOfToken : 1));
  }
  return std::min(power_of_two_below(kElementsOfBatch / elements), kLargestBatch);
}

std::vector<std::string> reads_of(Model::State& model, const Task& task) {
  const Loss loss = completed(task.loss(model));
  return model.use([&] { return LossTerm(loss, model.proto.graph).reads(); });
}

std::optional<data::Placement> placement_of(const data::Samples& samples, int64_t row) {
  return samples.images ? std::optional(samples.images->placement(row)) : std::nullopt;
}

std::vector<Prediction> predict_rows(Model::State& state, const data::TextRows& rows,
                                     const Dataset& dataset, const PredictOptions& options) {
  if (rows.size() == 0) return {};
  const TextModel model(state);
  const RowJob job{rows, dataset, &model, model.outputs};
  data::Wanted wanted = state.use([&] { return wanted_by(state); });
  wanted.inputs = state.inputs;
  const Task& task = choose_task(job, state, wanted);
  if (task.has_head && model.kind != TextModel::Classifier)
    fail("the model has no head yet: train it first");
  std::vector<Prediction> predictions =
      task.predict_rows != nullptr
          ? std::vector<Prediction>(rows.size(), {{"input", ""}})
          : predictions_for(state, task, data::Loader(task.read(job, wanted)), options.threshold);
  rows.each([&](int64_t index, const data::Json& row) {
    const data::Json& input = data::field_of(row, rows.text_keys()[0]);
    predictions[index][0].second = input.is_string() ? input.get<std::string>() : input.dump();
  });
  if (task.predict_rows != nullptr) task.predict_rows(job, predictions);
  return predictions;
}

}  // namespace

void infer_batches(
    Model::State& model, data::Loader loader, std::string_view purpose,
    const std::vector<std::string>& reads,
    const std::function<ir::Values(const ir::Values&)>& decode,
    const std::function<void(std::span<const int64_t>, const std::vector<Tensor>&)>& visit) {
  const auto run = [&](const Tensors& batch) {
    return infer_all(model, std::string(purpose), batch, reads, [&](onnx::Lowering& lowering) {
      ir::Values values;
      for (const std::string& name : reads) values.push_back(lowering.value(name));
      return decode(values);
    });
  };
  loader.take_part(0, 1);
  if (loader.batch_count()) loader.set_batch_size(batch_size_for(loader));
  for (bool has_begun = false;;) {
    try {
      const std::vector<std::vector<int64_t>> rows = loader.rows_of_batches();
      size_t index = 0;
      for (const NextBatch next = loader.start({}); const std::optional<Tensors> batch = next();
           has_begun = true) {
        poll_interrupt();
        visit(rows.empty() ? std::span<const int64_t>() : rows[index++], run(*batch));
      }
      return;
    } catch (const Error&) {
      // The file may take only the batch size that it declares.
      const std::optional<int64_t> fixed = fixed_batch_size(model.inputs);
      if (has_begun || !fixed || !loader.batch_count() || fixed == loader.batch_size()) throw;
      loader.set_batch_size(*fixed);
    }
  }
}

std::vector<Prediction> predictions_for(Model::State& model, const Task& task,
                                        const data::Loader& loader,
                                        std::optional<double> threshold) {
  const data::Samples& samples = loader.samples();
  std::vector<Prediction> predictions(loader.size());
  std::vector<int64_t> places(samples.count);
  for (int64_t place = 0; const int64_t row : loader.rows()) places[row] = place++;
  infer_batches(model, loader, task.name, reads_of(model, task), task.decode,
                [&](std::span<const int64_t> rows, const std::vector<Tensor>& tensors) {
                  const int64_t count = tensors[0].rank() > 0 ? tensors[0].shape()[0] : 0;
                  if (count == 0 || (!rows.empty() && count != std::ssize(rows)))
                    fail(
                        "the model's output has no row for each sample. For its tensors as they "
                        "are, use run");
                  for (int64_t i = 0; i < count; ++i) {
                    const int64_t row = rows.empty() ? std::ssize(predictions) : rows[i];
                    Prediction& prediction =
                        rows.empty() ? predictions.emplace_back() : predictions[places[row]];
                    prediction.reserve(3);
                    prediction.emplace_back(
                        "input", samples.name_of ? samples.name_of(row) : std::to_string(row + 1));
                    task.predict({tensors, i, samples.preprocessing.classes,
                                  placement_of(samples, row), threshold},
                                 prediction);
                  }
                });
  return predictions;
}

Prediction right_prediction(const Task& task, const data::Samples& samples, int64_t row,
                            const std::string& labels) {
  const Tensor own = samples.gather({&row, 1}, std::nullopt).at(labels).astype(DType::Float32);
  Prediction prediction{
      {"input", samples.name_of ? samples.name_of(row) : std::to_string(row + 1)}};
  task.predict_rightly(
      {{&own, 1}, 0, samples.preprocessing.classes, placement_of(samples, row), {}}, prediction);
  return prediction;
}

std::vector<Prediction> Model::predict(const Data& data, const PredictOptions& options) {
  check_fields(options);
  State& model = *state_;
  if (const std::optional<Dataset> dataset = data::dataset_of(data);
      dataset && holds_texts(model, *dataset)) {
    return within(dataset->path.string(), [&] {
      return predict_rows(model, data::TextRows(*dataset, data::TextRows::Of::Lines), *dataset,
                          options);
    });
  }
  const Task& task = model.use([&]() -> const Task& { return task_of_model(model); });
  if (task.predict == nullptr)
    fail("the task {} needs texts. For the model's tensors as they are, use run", task.name);
  const std::vector<std::string> reads = reads_of(model, task);
  data::Loader loader(data, model.use([&] {
    data::Wanted wanted = wanted_by(model);
    for (const ValueInfo* input : model.inputs_for(reads)) {
      if (std::ranges::count(model.inputs, input->name, &ValueInfo::name) != 0)
        wanted.inputs.push_back(*input);
    }
    return wanted;
  }),
                      "the data");
  std::vector<std::string> notes = loader.samples().notes;
  if (model.use([&] { return take_likeliest_pixel_scale(model, loader); }))
    notes.push_back(loader.samples().summary +
                    ". The model does not say which scale it takes: --mean and --std give another");
  for (const std::string& note : notes) {
    if (options.on_note) options.on_note(fmt::format("{}: {}", loader.name(), note));
  }
  return predictions_for(model, task, loader, options.threshold);
}

std::vector<Prediction> Model::predict_texts(const std::vector<std::string>& texts,
                                             const PredictOptions& options) {
  check_fields(options);
  return predict_rows(*state_, data::TextRows(texts), {}, options);
}

}  // namespace onnxgrad
