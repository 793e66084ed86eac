// A trainer follows its checkpoint. The writer's `fit` may have edited the model, and releases
// differ in which tensors they train, tie and part.
#pragma once

#include "data/arrays/safetensors.hpp"
#include "onnx/edit/scaling.hpp"
#include "train/reselection.hpp"

namespace onnxgrad {

/// The weights that a checkpoint of this trainer holds.
std::vector<const onnx::Weight*> stored_weights(const Trainer::State& state);
/// Adds what `fit` has done to the model, for a Migration to do again.
void describe_edits(const Trainer::State& state, std::map<std::string, std::string>& metadata);

/// Makes the model and the trainer what the writer of `stored` had. It is undone at its end, unless
/// it was kept.
class Migration {
 public:
  Migration(Trainer::State& state, const data::Safetensors& stored);
  ~Migration();
  Migration(const Migration&) = delete;
  Migration& operator=(const Migration&) = delete;

  /// Also does what cannot be undone.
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
