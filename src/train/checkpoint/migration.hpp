// Adapts a model and its trainer to a checkpoint, before any values are restored. The `fit` that
// wrote it may have edited the model (a new head, LoRA, scaling), and releases differ in which
// tensors they train, tie and split.
#pragma once

#include "data/arrays/safetensors.hpp"
#include "onnx/edit/scaling.hpp"
#include "train/reselection.hpp"

namespace onnxgrad {

/// The weights that a checkpoint of this trainer holds.
std::vector<const onnx::Weight*> stored_weights(const Trainer::State& state);
/// Records in `metadata` the edits that `fit` has made to the model, for a Migration to repeat.
void describe_edits(const Trainer::State& state, std::map<std::string, std::string>& metadata);

/// Edits the model and the trainer to match those that wrote `stored`. The destructor rolls that
/// back, unless `keep` was called.
class Migration {
 public:
  Migration(Trainer::State& state, const data::Safetensors& stored);
  ~Migration();
  Migration(const Migration&) = delete;
  Migration& operator=(const Migration&) = delete;

  /// Commits the migration, and makes the remaining changes, which cannot be undone.
  void keep();

 private:
  void repeat_edits(const data::Safetensors& stored);
  void follow_weights(const Tensors& stored);
  void undo();

  Trainer::State& state_;
  std::function<void()> undo_model_;
  WeightChoice before_;
  std::optional<Recipe> recipe_;
  bool has_old_defaults_ = false;
  bool has_own_lora_, has_changed_ = false;
  std::vector<onnx::Scaling> scalings_;
};

}  // namespace onnxgrad
