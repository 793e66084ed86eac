// The learning rates for a trainer that is given none. They follow from the weights and from the
// length of the run, and so are the same on every machine.
#pragma once

#include "onnxgrad/optimizers.hpp"
#include "train/model_state.hpp"

namespace onnxgrad {

struct Recipe {
  double factor_of(const std::string& name) const {
    return factors.contains(name) ? factors.at(name) : 1;
  }
  /// The constant rate for calls of `step` outside `fit`, where no schedule decays it.
  double step_lr() const;
  /// Sets the peak and the warm-up for a run of that many updates, if that is known.
  void plan(std::optional<int64_t> updates, int64_t samples_per_update);
  LrSchedule schedule() const;

  bool is_pretrained = false;
  double base_lr = 0;  // The peak for a run of the usual length.
  /// By weight name, the multiplier on the trainer's rate, where that is not 1.
  std::map<std::string, double> factors{};
  double weight_decay = 0;  // In place of AdamW's own, if it is above 0.

  // Of the latest call of `fit`.
  double peak_lr = 0;
  int64_t warmup = 0;
  bool decays = false;
};

Recipe choose_recipe(const Model::State& model, const std::vector<const onnx::Weight*>& trained);

}  // namespace onnxgrad
