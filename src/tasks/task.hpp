// What a model is trained to do. Each task is one file here, with how it is recognised, how its
// rows become samples, and its head, loss, metrics and predictions. task.cpp lists them.
#pragma once

#include "data/loader.hpp"
#include "data/text/text_rows.hpp"
#include "onnxgrad/trainer.hpp"
#include "tasks/text_model.hpp"
#include "train/fit/fit_place.hpp"

namespace onnxgrad {

struct TextLabels;

/// A model and its data.
struct TextJob {
  const TextModel& model;
  const data::TextRows& rows;
  std::optional<int64_t> max_length{};  // The caller's.

  /// Parsed at the first call, since choosing the task and reading for it both need them.
  const TextLabels& labels() const;
  mutable std::shared_ptr<const TextLabels> parsed_labels{};
};

struct Task {
  enum Head : uint8_t { None, ForEachClass, OneNumber };

  std::string_view name;
  std::vector<TextModel::Kind> kinds;  // Of the models that it suits.
  /// Whether the rows call for it, given a model that it suits.
  bool (*is_likely)(const TextJob&);
  /// Without wanted labels, it reads only the inputs. Without wanted inputs, only the classes.
  data::Samples (*read)(const TextJob&, const data::Wanted&);
  Head head;
  Loss (*loss)(const TextModel&);
  /// Adds its own metrics to "loss" and any "accuracy". `confusion` is filled if it has a head.
  void (*measure)(const TextModel&, const data::Loader&, const Confusion& confusion, Metrics&);
  /// Adds the result to each row's prediction.
  void (*predict)(const TextJob&, std::vector<Prediction>&);
};

extern const Task kLanguageModel, kSeq2Seq, kEmbedding, kMultiLabel, kRegression, kClassification;

/// The task that these samples were read for, or null.
const Task* task_of(const data::Samples& samples);
/// Lets `wanted` read text, if the model takes tokens. The caller holds the model's mutex.
void want_text(Model::State& model, data::Wanted& wanted);

// Helpers for the tasks.

/// Without labels: one text or a pair for each row.
std::vector<data::TokenSample> encode_rows(const TextJob& job);
/// Runs the model on all of `loader`, in inference mode, and gives a row of numbers for each text:
/// a classifier's outputs, or an encoder's embedding. Rows are in the order of the data, with the
/// first text of each sample, and then the second of each.
Tensor outputs_for(const TextModel& model, const data::Loader& loader);
/// The same for the job's rows, as `encode_rows` reads them.
Tensor outputs_for(const TextJob& job);
/// Cross-entropy over the vocabulary, at each position.
Loss token_loss(const TextModel& model);
/// Adds "perplexity".
void measure_perplexity(const TextModel& model, const data::Loader& loader,
                        const Confusion& confusion, Metrics& metrics);
/// Adds the greedy reply to each row's first text as its "value".
void predict_replies(const TextJob& job, std::vector<Prediction>& predictions);

}  // namespace onnxgrad
