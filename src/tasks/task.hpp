// What a model is trained to do. Each task is one file here, with how it is recognised, how its
// data becomes samples, and its head, loss, metrics and predictions. task.cpp lists them.
#pragma once

#include "data/images/image_samples.hpp"
#include "data/loader.hpp"
#include "data/text/text_rows.hpp"
#include "onnxgrad/trainer.hpp"
#include "tasks/findings.hpp"
#include "tasks/text/text_model.hpp"

namespace onnxgrad {

struct RowLabels;

/// A model, and a file whose rows have texts or the paths of images.
struct RowJob {
  const data::TextRows& rows;
  const Dataset& dataset;
  const TextModel* text_model;     // Null for images.
  std::optional<int64_t> outputs;  // Of the model's head, for each sample.
  bool is_multi_label = false;     // If that is known.

  const TextModel& model() const { return *text_model; }
  /// Parsed at the first call, since choosing the task and reading for it both need them.
  const RowLabels& labels() const;
  mutable std::shared_ptr<const RowLabels> parsed_labels{};
};

/// One batch of an evaluation.
struct Observation {
  const Tensor &predicted, &actual;
  std::span<const Tensor> observed;  // As the loss's Score lists them.
  const data::Samples& samples;
  std::span<const int64_t> rows;  // Empty for a caller's own batches.
};

/// One sample of a batch, of which a prediction is to be made.
struct Answer {
  std::span<const Tensor> tensors;
  int64_t sample;
  const std::vector<std::string>& classes;
  std::optional<data::Placement> placement;  // If it is from an image file.
  std::optional<double> threshold;

  /// Its part of one of the tensors, which must be of type T.
  template <class T = float>
  std::span<const T> part(size_t tensor) const {
    const int64_t size = tensors[tensor].size() / tensors[tensor].shape()[0];
    return {tensors[tensor].data<T>() + sample * size, static_cast<size_t>(size)};
  }
  /// A class's name, or else its number.
  std::string name_of(int64_t position) const {
    return position < std::ssize(classes) ? classes[position] : std::to_string(position);
  }
};

struct Task {
  std::string_view name;
  bool has_head = false;  // Its model ends in a layer that is made for the data's labels.

  // For a file of rows.
  std::vector<TextModel::Kind> kinds{};  // Of the text models that it suits.
  /// Whether the rows call for it, given a model that it suits.
  bool (*is_likely)(const RowJob&) = nullptr;
  /// Without wanted labels, it reads only the inputs. Without wanted inputs, only the classes.
  data::Samples (*read)(const RowJob&, const data::Wanted&) = nullptr;

  // For a task with an output for each part of an image. The caller of the first holds the mutex.
  /// The number of the model's classes, or nothing if it is no model for this task.
  std::optional<int64_t> (*count_classes)(const Model::State&) = nullptr;
  /// Nothing unless the data has such labels. `wanted.outputs` is that number.
  std::optional<data::LabelledImages> (*open_images)(const Dataset&, const data::Wanted&) = nullptr;
  /// Chooses what is still open of how the images are read.
  void (*choose_reading)(const Model::State&, data::LabelledImages&) = nullptr;

  Loss (*loss)(Model::State&) = nullptr;
  void (*observe)(const Observation&, Findings&) = nullptr;
  /// Adds its own metrics to "loss" and any "accuracy".
  void (*measure)(Model::State&, const data::Loader&, Findings&, Metrics&) = nullptr;

  /// Graph code, from the tensors that the loss reads to those that `predict` takes.
  ir::Values (*decode)(const ir::Values&) = nullptr;
  void (*predict)(const Answer&, Prediction&) = nullptr;
  /// The same from a batch's labels, as float32: what a model without mistakes would say.
  void (*predict_rightly)(const Answer&, Prediction&) = nullptr;
  /// In place of those, for texts. It adds the result to each row's prediction.
  void (*predict_rows)(const RowJob&, std::vector<Prediction>&) = nullptr;
};

extern const Task kLanguageModel, kSeq2Seq, kEmbedding, kMultiLabel, kRegression, kClassification,
    kDetection, kSegmentation;

/// Null if there is none.
const Task* task_named(std::string_view name);
/// The one that a file of rows calls for.
const Task& choose_task(const RowJob& job, const Model::State& model, const data::Wanted& wanted);

// The caller of these holds the model's mutex.

/// The one that the caller has named, or that the model remembers, or else that its output
/// suggests.
const Task& task_of_model(const Model::State& model);
/// The number of outputs of its head, for each sample, pixel or box.
std::optional<int64_t> class_outputs(const Model::State& model);
/// What the model needs of any data, but for its inputs and labels.
data::Wanted wanted_by(Model::State& model);

// Helpers for the tasks.

/// Without labels: one text or a pair for each row.
std::vector<data::TokenSample> encode_rows(const RowJob& job);
/// Cross-entropy over the vocabulary, at each position.
Loss token_loss(Model::State& model);
/// Adds "perplexity".
void measure_perplexity(Model::State& model, const data::Loader& loader, Findings& findings,
                        Metrics& metrics);
/// Adds the greedy reply to each row's first text as its "value".
void predict_replies(const RowJob& job, std::vector<Prediction>& predictions);
/// The name of the graph's input that takes images.
std::string image_input_name(const onnx::GraphProto& graph);
/// The size of a batch of images, whether it is NCHW or NHWC.
data::ImageSize size_of_images(const Shape& batch);
/// The size for a model that leaves it open: that of most images, but with no side over `longest`,
/// and in multiples of 32, which the strides of such models divide.
std::vector<int64_t> size_to_suit(const data::ImageFiles& images, int64_t longest);

// In predict.cpp.

/// Runs the model in inference mode on all of `loader`, batch by batch. `decode` makes the tensors
/// that `visit` gets of those that the model `reads`. A caller's own batches have no rows.
void infer_batches(
    Model::State& model, data::Loader loader, std::string_view purpose,
    const std::vector<std::string>& reads,
    const std::function<ir::Values(const ir::Values&)>& decode,
    const std::function<void(std::span<const int64_t> rows, const std::vector<Tensor>&)>& visit);
/// One for each of the loader's rows, in its order. The task must have `predict`.
std::vector<Prediction> predictions_for(Model::State& model, const Task& task,
                                        const data::Loader& loader,
                                        std::optional<double> threshold = {});
/// What `predict_rightly` gives for one row.
Prediction right_prediction(const Task& task, const data::Samples& samples, int64_t row,
                            const std::string& labels);

}  // namespace onnxgrad
