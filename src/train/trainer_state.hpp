// What a Trainer holds. Its parts do the work:
// - `inputs` turns a batch into a program's inputs, and step/step_builder.hpp builds the graph.
// - `runner` compiles and runs the programs.
// - `accumulator` sums micro-batches.
// - `strategy` is all that differs between one process and many.
// - reselection.hpp lets it go on after its model, or its choice of weights, has changed.
#pragma once

#include "data/samples.hpp"
#include "train/defaults/recipe.hpp"
#include "train/fit/fit_place.hpp"
#include "train/losses/objective.hpp"
#include "train/optimizers/learning_rate.hpp"
#include "train/selection.hpp"
#include "train/step/nonfinite_updates.hpp"
#include "train/step/step_builder.hpp"
#include "train/step/step_inputs.hpp"
#include "train/step/step_runner.hpp"
#include "train/step/strategy.hpp"

namespace onnxgrad {

struct Trainer::State {
  /// `replicas` is null for a trainer that is alone.
  State(const Model& handle, const TrainerOptions& given, Replicas* replicas);

  // The caller of each holds the model's mutex.

  /// Returns the outputs that step_builder.hpp lists. They are valid until the next run.
  std::vector<Tensor>& run(Purpose purpose, const Tensors& batch, const Tensors& output_gradients);
  /// Gives the trained weights the type that the options ask for, and shards them if they do. Among
  /// replicas, it is a collective.
  void hold_weights();
  /// The type in which the optimizer keeps its state for a weight of type `stored`.
  DType memory_type(DType stored) const;
  /// After each update, which the loss scale may have skipped.
  void record_update(bool was_applied);
  /// Zeroes the optimizer's state, and drops the micro-batches accumulated so far.
  void forget_optimizer();
  /// Refuses a trainer that is older than the model's head.
  void check_current() const;
  data::Wanted wanted_data(bool is_training) const;

  Model owner;
  Model::State& model;
  TrainerOptions options;     // It always has an optimizer. That and the loss are `completed`.
  bool has_own_lora = false;  // The library has chosen LoRA, and not the caller.
  uint64_t heads = 0;  // How often the model's head had been replaced, when it last followed that.
  std::optional<Loss> task_loss;  // In place of an automatic one, since the last data had a task.
  Objective objective;

  std::vector<const onnx::Weight*> trained;
  std::vector<Grouped> optimizers;                // For each trained weight.
  std::vector<Tensors> optimizer_memory;          // Likewise.
  std::map<const onnx::Weight*, bool> is_stored;  // Where a restored checkpoint has decided it.

  LossScaler scaler;
  LearningRate lr;
  std::optional<Recipe> recipe;  // Unless the rate is the caller's.
  Accumulator accumulator;
  NonfiniteUpdates nonfinite;
  int64_t steps = 0;
  int64_t steps_remembered = 0;  // Since the optimizer's state was last forgotten.
  int64_t epochs = 0;
  std::optional<uint64_t> held_revision;  // The model's, after the last `hold_weights`.

  // Of `fit`.
  bool is_quiet = false;
  bool is_fitting = false;
  std::optional<FitPlace> place;
  bool resumes = false;     // The next `fit` keeps `place`.
  double max_momentum = 1;  // Within `fit`, the cap on batch norms' momentum.
  /// Set by restoring a checkpoint of the first release, to keep its behaviour: labels are neither
  /// shifted nor scanned to choose the loss, and batch norms run as they are written.
  bool has_old_defaults = false;
  std::filesystem::path checkpoint_file;  // The one last saved or restored.

  StepInputs inputs{*this};
  StepRunner runner{*this};
  std::unique_ptr<Strategy> strategy;
};

}  // namespace onnxgrad
