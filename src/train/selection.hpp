// Which weights a trainer trains, and with which options.
#pragma once

#include "onnxgrad/trainer.hpp"
#include "train/model_state.hpp"

namespace onnxgrad {

using Patterns = std::vector<std::string>;

/// Whether something that goes by any of `names` is trainable and not frozen.
bool is_selected(const std::vector<std::string>& names, const Patterns& trainable,
                 const Patterns& frozen);

/// Whether `options` select `weight`, which must be one that can be trained.
bool is_trained(const onnx::Weight& weight, const Model::State& model,
                const TrainerOptions& options);

/// Refuses a pattern that matches nothing, and a choice that leaves nothing to train. Under LoRA,
/// it adds the adapters that the model lacks. The two copies of a shared embedding become one
/// weight.
std::vector<const onnx::Weight*> select_weights(Model::State& model, const TrainerOptions& options);

/// Whether nearly all of its layers' weights are quantized, so that only LoRA can change much.
bool is_mostly_quantized(const Model::State& model);

/// An optimizer with the options of one weight's groups.
struct Grouped {
  Optimizer optimizer;
  std::optional<double> lr;
  double factor = 1;  // Multiplies the optimizer's rate, unless `lr` is set.
};
std::vector<Grouped> group_weights(const Optimizer& optimizer, const Model::State& model,
                                   const std::vector<const onnx::Weight*>& trained);

}  // namespace onnxgrad
