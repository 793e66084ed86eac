// Choosing the task, and what several tasks share.
#include "tasks/task.hpp"

#include "core/shape.hpp"
#include "onnx/edit/editing.hpp"
#include "onnx/edit/scaling.hpp"
#include "train/preprocessing.hpp"

namespace onnxgrad {
namespace {

/// The first one that is likely is taken.
constexpr std::array kTasks{&kLanguageModel, &kSeq2Seq,        &kEmbedding, &kMultiLabel,
                            &kRegression,    &kClassification, &kDetection, &kSegmentation};

/// What the model's head was trained for, if that is known.
const Task* remembered_task(const TextModel* text, const data::Preprocessing& known) {
  if (text != nullptr && text->kind != TextModel::Classifier) return nullptr;
  if (!known.task.empty()) return task_named(known.task[0]);
  const std::string type = text != nullptr ? text->settings.problem_type : "";
  return type == "multi_label_classification" ? &kMultiLabel
         : type == "regression"               ? &kRegression
                                              : nullptr;
}

}  // namespace

const Task* task_named(std::string_view name) {
  const auto* found = std::ranges::find(kTasks, name, &Task::name);
  return found != kTasks.end() ? *found : nullptr;
}

const Task& choose_task(const RowJob& job, const Model::State& model, const data::Wanted& wanted) {
  const TextModel* text = job.text_model;
  const TextModel::Kind kind = text != nullptr ? text->kind : TextModel::Classifier;
  const char* description = text != nullptr ? text->description() : "for images";
  if (const Task* given = task_named(model.task)) {
    if (!contains(given->kinds, kind))
      fail("the task {} does not suit the model, which is {}", given->name, description);
    return *given;
  }
  const Task* remembered = remembered_task(text, wanted.preprocessing);
  if (remembered != nullptr && remembered->has_head && contains(remembered->kinds, kind) &&
      (!wanted.is_training || (remembered == &kMultiLabel && !kRegression.is_likely(job))))
    return *remembered;
  if (wanted.labels.empty() && kind == TextModel::Classifier)
    return job.outputs == 1 && wanted.preprocessing.classes.empty() ? kRegression : kClassification;
  for (const Task* task : kTasks) {
    if (contains(task->kinds, kind) && (wanted.labels.empty() || task->is_likely(job)))
      return *task;
  }
  if (kind == TextModel::Decoder)
    fail(
        "it has the labels \"{}\", but the model is a language model: to learn the texts alone, "
        "give --task language-model",
        job.rows.label_keys().at(0));
  fail("the model is {}, which needs labels for {}: name them with --label", description,
       quoted_list(job.rows.text_keys()));
}

const Task& task_of_model(const Model::State& model) {
  const data::Preprocessing known = preprocessing_of(model.proto);
  for (const Task* task : {task_named(model.task), remembered_task(nullptr, known)}) {
    if (task != nullptr) return *task;
  }
  for (const Task* task : kTasks) {
    if (task->count_classes != nullptr && task->count_classes(model)) return *task;
  }
  const onnx::GraphProto& graph = model.proto.graph;
  const auto output = std::ranges::find_if(graph.outputs, is_float, &ValueInfo::dtype);
  if (output == graph.outputs.end()) fail("it has no float output");
  const std::optional<int64_t> outputs = outputs_per_sample(model, "");
  if (onnx::ends_in_sigmoid(graph, output->name))
    return outputs == 1 ? kClassification : kMultiLabel;
  if (!known.classes.empty()) return kClassification;
  const auto features =
      onnx::features_of(model.proto, model.weights, evaluator_on(model.device.host()));
  if (features && features->need_head(1)) return kEmbedding;
  // skl2onnx calls a regressor's output "variable".
  const bool is_quantity = outputs == 1 || output->name == "variable" ||
                           onnx::scaling_of(graph, onnx::Scaling::Output) ||
                           (output->shape && output->shape->size() == 3);
  return is_quantity ? kRegression : kClassification;
}

std::optional<int64_t> class_outputs(const Model::State& model) {
  for (const Task* task : kTasks) {
    if (const auto count =
            task->count_classes != nullptr ? task->count_classes(model) : std::nullopt)
      return count;
  }
  return outputs_per_sample(model, "");
}

std::vector<data::TokenSample> encode_rows(const RowJob& job) {
  const std::vector<std::string>& keys = job.rows.text_keys();
  if (keys.size() > 2) fail("a row may have one text or a pair, but not {}", quoted_list(keys));
  const int64_t max_length = job.model().max_length(job.dataset.max_length, 512);
  std::vector<data::TokenSample> samples(job.rows.size());
  job.rows.each([&](int64_t index, const data::Json& row) {
    std::optional<std::string_view> pair;
    if (keys.size() == 2) pair = data::text_of(row, keys[1]);
    samples[index].texts = {job.model().encode(data::text_of(row, keys[0]), pair, max_length)};
  });
  return samples;
}

Loss token_loss(Model::State& /*model*/) { return Loss("cross_entropy", {{"axis", int64_t{2}}}); }

void measure_perplexity(Model::State& /*model*/, const data::Loader& /*loader*/,
                        Findings& /*findings*/, Metrics& metrics) {
  metrics["perplexity"] = std::exp(metrics.at("loss"));
}

std::string image_input_name(const onnx::GraphProto& graph) {
  const auto found = std::ranges::find_if(graph.inputs, [&](const ValueInfo& info) {
    return (!info.shape || info.shape->size() == 4) &&
           std::ranges::count(graph.initializers, info.name, &onnx::TensorProto::name) == 0;
  });
  if (found == graph.inputs.end()) fail("it has no input with four axes, for images");
  return found->name;
}

data::ImageSize size_of_images(const Shape& batch) {
  if (batch.size() != 4) fail("the images must have four axes, but have the shape {}", batch);
  const int first = data::has_channels_last(batch) ? 1 : 2;
  return {batch[first], batch[first + 1]};
}

std::vector<int64_t> size_to_suit(const data::ImageFiles& images, int64_t longest) {
  const data::ImageSize usual = images.usual_size();
  const int64_t own = std::max({usual.height, usual.width, longest});
  return {ceil_div(usual.height * longest, 32 * own) * 32,
          ceil_div(usual.width * longest, 32 * own) * 32};
}

Tokenizer Model::tokenizer() const {
  if (!state_->folder) fail("a model that was loaded from bytes has no tokenizer");
  return state_->folder->tokenizer();
}

}  // namespace onnxgrad
