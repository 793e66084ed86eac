// A trainer that goes on after its model, or its choice of weights, has changed: by `fit`, which
// may add a head or LoRA, or by a checkpoint.
#include "data/classes.hpp"
#include "train/preprocessing.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {
namespace {

/// The input that holds token ids, if the output can have logits for each position.
const ValueInfo* token_input_of(const std::vector<ValueInfo>& inputs, const ValueInfo& output) {
  if (output.shape && output.shape->size() != 3) return nullptr;
  for (const char* name : {"decoder_input_ids", "input_ids", ""}) {
    for (const ValueInfo& input : inputs) {
      const bool is_other = input.name.ends_with("mask") || input.name.starts_with("position") ||
                            input.name.starts_with("token_type");
      if (is_integer(input.dtype) && input.name.starts_with(name) && !is_other) return &input;
    }
  }
  return nullptr;
}

}  // namespace

void Trainer::State::follow_model() {
  objective = Objective(options.loss, model.proto.graph);
  heads_ = model.heads;
  declared_inputs_.clear();
  loss_inputs_.clear();
  for (const ValueInfo* input : model.inputs_for(objective.reads()))
    declared_inputs_.push_back(*input);
  for (const ValueInfo& input : declared_inputs_) loss_inputs_.push_back(&input);
  const LossTerm* judged = objective.judged();
  token_input_ = judged != nullptr && judged->finds_shift() && !has_old_defaults
                     ? token_input_of(declared_inputs_, judged->output())
                     : nullptr;
  is_loss_settled_ = false;
  set_classes(preprocessing_of(model.proto).classes);
}

void Trainer::State::reselect() {
  Choice choice = choice_of(select_weights(model, options), is_stored);
  exchange(choice);
  follow_model();
  join_replicas();
  if (recipe) recipe = choose_recipe(model, trained);
  follow_recipe();
}

void Trainer::State::replace_head(const onnx::NewHead& head) {
  const std::function<void()> undo = model.snapshot();
  try {
    const auto is_untrained = [&](const onnx::Adapter& adapter) {
      const std::vector<float> up = model.weights.find(adapter.up)->storage().to_vector<float>();
      return options.lora && std::ranges::count(up, 0.0F) == std::ssize(up);
    };
    model.remove_adapters(is_untrained);
    model.replace_head(head);
    reselect();
  } catch (const Error&) {
    undo();
    throw;
  }
}

void Trainer::State::follow_recipe() {
  bool has_changed = false;
  for (size_t i = 0; i < trained.size(); ++i) {
    const double factor = recipe ? recipe->factor_of(trained[i]->name) : 1;
    has_changed = std::exchange(optimizers_[i].factor, factor) != factor || has_changed;
  }
  model.edits += has_changed ? 1 : 0;
  if (!recipe) return lr.plan(LearningRate(*options.optimizer).peak(), {});
  is_fitting ? lr.plan(recipe->peak_lr, recipe->schedule()) : lr.plan(recipe->step_lr(), {});
}

void Trainer::State::set_classes(const std::vector<std::string>& names) {
  const std::vector<int64_t> values = data::class_values(names);
  model.edits += std::exchange(class_values_, values) != values ? 1 : 0;
}

Trainer::State::Choice Trainer::State::choice_of(std::vector<const onnx::Weight*> weights,
                                                 std::map<const onnx::Weight*, bool> stored) const {
  std::map<const onnx::Weight*, size_t> places;
  for (const onnx::Weight* weight : trained) places.emplace(weight, places.size());
  std::vector<Tensors> memory;
  for (const onnx::Weight* weight : weights) {
    const auto found = places.find(weight);
    // A replica's piece of the state follows from all the weights that are trained.
    memory.push_back(found != places.end() && !options.shard_optimizer
                         ? optimizer_memory[found->second]
                         : Tensors());
  }
  std::vector<Grouped> grouped = group_weights(*options.optimizer, model, weights);
  return {std::move(weights), std::move(stored), std::move(grouped), std::move(memory),
          options.lora};
}

void Trainer::State::exchange(Choice& choice) {
  trained.swap(choice.trained);
  is_stored.swap(choice.is_stored);
  optimizers_.swap(choice.optimizers);
  optimizer_memory.swap(choice.optimizer_memory);
  options.lora.swap(choice.lora);
  ++model.edits;
  if (!replication) return;
  replication.reset();
  sums.clear();
  pending = 0;
}

}  // namespace onnxgrad
