// Choosing the task, and what several tasks share.
#include "tasks/task.hpp"

#include <numeric>

#include "core/interrupt.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "train/inference.hpp"
#include "train/losses/contrastive.hpp"
#include "train/preprocessing.hpp"

namespace onnxgrad {
namespace {

/// The first one that is likely is taken.
constexpr std::array kTasks{&kLanguageModel, &kSeq2Seq,    &kEmbedding,
                            &kMultiLabel,    &kRegression, &kClassification};

const Task* task_named(std::string_view name) {
  const auto* found = std::ranges::find(kTasks, name, &Task::name);
  return found != kTasks.end() ? *found : nullptr;
}

/// What the model's head was trained for, if that is known.
const Task* remembered_task(const TextModel& model, const data::Preprocessing& known) {
  if (model.kind != TextModel::Classifier) return nullptr;
  if (!known.task.empty()) return task_named(known.task[0]);
  if (model.settings.problem_type == "multi_label_classification") return &kMultiLabel;
  return model.settings.problem_type == "regression" ? &kRegression : nullptr;
}

const Task& choose_task(const TextJob& job, const data::Wanted& wanted) {
  const TextModel& model = job.model;
  if (const Task* given = task_named(model.model.task)) {
    if (!contains(given->kinds, model.kind))
      fail("the task {} does not suit the model, which is {}", given->name, model.description());
    return *given;
  }
  const Task* remembered = remembered_task(model, wanted.preprocessing);
  if (remembered != nullptr && remembered->head != Task::None &&
      (!wanted.is_training || (remembered == &kMultiLabel && !kRegression.is_likely(job))))
    return *remembered;
  if (wanted.labels.empty()) {
    if (model.kind == TextModel::Classifier)
      return model.outputs == 1 && wanted.preprocessing.classes.empty() ? kRegression
                                                                        : kClassification;
    return **std::ranges::find_if(
        kTasks, [&](const Task* task) { return contains(task->kinds, model.kind); });
  }
  for (const Task* task : kTasks) {
    if (contains(task->kinds, model.kind) && task->is_likely(job)) return *task;
  }
  if (model.kind == TextModel::Decoder)
    fail(
        "it has the labels \"{}\", but the model is a language model: to learn the texts alone, "
        "give --task language-model",
        job.rows.label_keys().at(0));
  fail("the model is {}, which needs labels for {}: name them with --label", model.description(),
       quoted_list(job.rows.text_keys()));
}

data::Samples read_text(Model::State& state, const Dataset& dataset, const data::Wanted& wanted) {
  const TextModel model(state);
  const data::TextRows rows(dataset, model.kind != TextModel::Decoder);
  const TextJob job{model, rows, dataset.max_length};
  const Task& task = choose_task(job, wanted);
  data::Samples samples = task.read(job, wanted);
  samples.task = task.name;
  // Only a head's task cannot be told from the graph later.
  if (task.head != Task::None) samples.preprocessing.task = {std::string(task.name)};
  samples.summary =
      fmt::format("{}, from {}: {}", task.name, quoted_list(rows.text_keys()), samples.summary);
  return samples;
}

std::vector<Prediction> predictions_for(const TextJob& job) {
  std::vector<Prediction> predictions(job.rows.size());
  if (predictions.empty()) return predictions;
  const data::Wanted wanted{.preprocessing = job.model.model.use(
                                [&] { return preprocessing_of(job.model.model.proto); })};
  job.rows.each([&](int64_t index, const data::Json& row) {
    const data::Json& input = data::field_of(row, job.rows.text_keys()[0]);
    predictions[index] = {{"input", input.is_string() ? input.get<std::string>() : input.dump()}};
  });
  choose_task(job, wanted).predict(job, predictions);
  return predictions;
}

}  // namespace

const Task* task_of(const data::Samples& samples) { return task_named(samples.task); }

void want_text(Model::State& model, data::Wanted& wanted) {
  if (!takes_tokens(model)) return;
  wanted.has_tokenizer = model.folder && model.folder->has_tokenizer();
  wanted.read_text = std::bind_front(read_text, std::ref(model));
}

std::vector<data::TokenSample> encode_rows(const TextJob& job) {
  const std::vector<std::string>& keys = job.rows.text_keys();
  if (keys.size() > 2) fail("a row may have one text or a pair, but not {}", quoted_list(keys));
  const int64_t max_length = job.model.max_length(job.max_length, 512);
  std::vector<data::TokenSample> samples(job.rows.size());
  job.rows.each([&](int64_t index, const data::Json& row) {
    std::optional<std::string_view> pair;
    if (keys.size() == 2) pair = data::text_of(row, keys[1]);
    samples[index].texts = {job.model.encode(data::text_of(row, keys[0]), pair, max_length)};
  });
  return samples;
}

Tensor outputs_for(const TextModel& model, const data::Loader& loader) {
  constexpr int64_t kTokensOfBatch = 4096;
  const auto pool = [&](onnx::Lowering& lowering) {
    const ir::Value output = lowering.value(model.output);
    if (model.kind != TextModel::Encoder) return output;
    const ir::Value vectors =
        pooled(model.settings.pooling, output, lowering.value("attention_mask"));
    return model.settings.normalizes && !model.is_pooled ? unit_vectors(vectors) : vectors;
  };
  const data::Samples& samples = loader.samples();
  std::vector<int64_t> places(loader.size());
  std::iota(places.begin(), places.end(), 0);
  const auto bucket = [&](int64_t place) { return samples.bucket_of(loader.rows()[place]); };
  std::ranges::stable_sort(places, {}, bucket);
  Tensor all;
  for (auto first = places.begin(); first != places.end();) {
    poll_interrupt();
    const auto end = std::ranges::upper_bound(first, places.end(), bucket(*first), {}, bucket);
    const int64_t count =
        std::min<int64_t>(end - first, std::max<int64_t>(kTokensOfBatch / bucket(*first).first, 1));
    std::vector<int64_t> rows;
    for (int64_t i = 0; i < count; ++i) rows.push_back(loader.rows()[first[i]]);
    const Tensor part = infer(model.model, "outputs", samples.gather(rows, std::nullopt),
                              {model.output, "attention_mask"}, pool)
                            .astype(DType::Float32);
    const int64_t texts = part.shape()[0] / count, width = part.size() / part.shape()[0];
    if (!all.defined()) all = Tensor(DType::Float32, {texts * loader.size(), width});
    for (int64_t i = 0; i < texts * count; ++i)
      std::copy_n(part.data<float>() + i * width, width,
                  all.data<float>() + (i / count * loader.size() + first[i % count]) * width);
    first += count;
  }
  return all;
}

Tensor outputs_for(const TextJob& job) {
  return outputs_for(job.model,
                     data::Loader(data::samples_of_tokens(encode_rows(job), {}, job.model.padding,
                                                          {.inputs = job.model.model.inputs})));
}

Loss token_loss(const TextModel& /*model*/) {
  return Loss("cross_entropy", {{"axis", int64_t{2}}});
}

void measure_perplexity(const TextModel& /*model*/, const data::Loader& /*loader*/,
                        const Confusion& /*confusion*/, Metrics& metrics) {
  metrics["perplexity"] = std::exp(metrics.at("loss"));
}

Tokenizer Model::tokenizer() const {
  if (!state_->folder) fail("a model that was loaded from bytes has no tokenizer");
  return state_->folder->tokenizer();
}

std::vector<Prediction> Model::predict(const Dataset& data) {
  const TextModel model = within(state_->source, [&] { return TextModel(*state_); });
  return within(data.path.string(), [&] {
    std::error_code ignored;
    if (holds_arrays(data.path) || is_directory(data.path, ignored))
      fail("predict takes a file of texts: for other data, use run");
    return predictions_for({model, data::TextRows(data, true), data.max_length});
  });
}

std::vector<Prediction> Model::predict_texts(const std::vector<std::string>& texts) {
  return predictions_for({TextModel(*state_), data::TextRows(texts)});
}

}  // namespace onnxgrad
