// Brings a trainer up to date after its model, or its choice of weights, has changed: by `fit`,
// which may add a head or LoRA, or by a checkpoint. The caller of each function holds the model's
// mutex.
#pragma once

#include "train/trainer_state.hpp"

namespace onnxgrad {

/// The members of a trainer that say which weights are trained and stored.
struct WeightChoice {
  std::vector<const onnx::Weight*> trained;
  std::map<const onnx::Weight*, bool> is_stored;
  std::vector<Grouped> optimizers;
  std::vector<Tensors> optimizer_memory;
  std::optional<LoRA> lora;
};

/// The choice that trains `weights`. Those that are already trained keep their optimizer state,
/// unless that is sharded.
WeightChoice choice_of(const Trainer::State& state, std::vector<const onnx::Weight*> weights,
                       std::map<const onnx::Weight*, bool> stored);
/// Swaps it with the trainer's own. Replicas then have to join again.
void swap_choice(Trainer::State& state, WeightChoice& choice);
/// Selects the weights anew, after the model has got a head, or the trainer LoRA.
void reselect(Trainer::State& state);
/// Replaces the model's head, and keeps this trainer usable. LoRA adapters that are still untrained
/// are made anew.
void replace_head(Trainer::State& state, const onnx::NewHead& head);
/// Lets the model encode a table's columns, and keeps this trainer usable. Returns the width that
/// they are expanded to, or 0.
int64_t encode_columns(Trainer::State& state, const onnx::ColumnEncodings& columns);
/// Rebuilds the objective and the inputs from the model's graph, after an edit that the trainer
/// knows of.
void follow_model(Trainer::State& state);
/// Makes the rates those of `state.recipe`, within `fit` or for single steps.
void follow_recipe(Trainer::State& state);
/// Sets the mapping from a batch's label values to classes, which follows from the class names.
void set_classes(Trainer::State& state, const std::vector<std::string>& names);

}  // namespace onnxgrad
