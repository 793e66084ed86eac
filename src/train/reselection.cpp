// Each change that compiled programs could depend on counts as an edit of the model, which drops
// them.
#include "train/reselection.hpp"

#include "data/classes.hpp"
#include "train/preprocessing.hpp"

namespace onnxgrad {

void follow_model(Trainer::State& state) {
  state.objective =
      Objective(state.task_loss.value_or(state.options.loss), state.model.proto.graph);
  state.heads = state.model.heads;
  state.inputs.follow_model();
  state.strategy->follow_model();
  set_classes(state, preprocessing_of(state.model.proto).classes);
}

void reselect(Trainer::State& state) {
  WeightChoice choice =
      choice_of(state, select_weights(state.model, state.options), state.is_stored);
  swap_choice(state, choice);
  follow_model(state);
  state.strategy->join();
  if (state.recipe) state.recipe = choose_recipe(state.model, state.trained);
  follow_recipe(state);
}

void replace_head(Trainer::State& state, const onnx::NewHead& head) {
  const std::function<void()> undo = state.model.snapshot();
  try {
    const auto is_untrained = [&](const onnx::Adapter& adapter) {
      const std::vector<float> up =
          state.model.weights.find(adapter.up)->storage().to_vector<float>();
      return state.options.lora && std::ranges::count(up, 0.0F) == std::ssize(up);
    };
    state.model.remove_adapters(is_untrained);
    state.model.replace_head(head);
    reselect(state);
  } catch (const Error&) {
    undo();
    throw;
  }
}

int64_t encode_columns(Trainer::State& state, const onnx::ColumnEncodings& columns) {
  const int64_t width = state.model.encode_columns(columns, state.options.seed);
  if (width > 0) reselect(state);
  return width;
}

void follow_recipe(Trainer::State& state) {
  bool has_changed = false;
  for (size_t i = 0; i < state.trained.size(); ++i) {
    const double factor = state.recipe ? state.recipe->factor_of(state.trained[i]->name) : 1;
    has_changed = std::exchange(state.optimizers[i].factor, factor) != factor || has_changed;
    if (!state.options.choose_weight_decay || !state.options.choose_lr) continue;
    const OptionValue decay = state.recipe && state.recipe->weight_decay > 0
                                  ? OptionValue(state.recipe->weight_decay)
                                  : state.options.optimizer->options.at("weight_decay");
    has_changed =
        std::exchange(state.optimizers[i].optimizer.options["weight_decay"], decay) != decay ||
        has_changed;
  }
  state.model.edits += has_changed ? 1 : 0;
  if (!state.recipe) return state.lr.plan(LearningRate(*state.options.optimizer).peak(), {});
  state.is_fitting ? state.lr.plan(state.recipe->peak_lr, state.recipe->schedule())
                   : state.lr.plan(state.recipe->step_lr(), {});
}

void set_classes(Trainer::State& state, const std::vector<std::string>& names) {
  const std::vector<int64_t> values = data::class_values(names);
  state.model.edits += std::exchange(state.inputs.class_values, values) != values ? 1 : 0;
}

WeightChoice choice_of(const Trainer::State& state, std::vector<const onnx::Weight*> weights,
                       std::map<const onnx::Weight*, bool> stored) {
  std::map<const onnx::Weight*, size_t> places;
  for (const onnx::Weight* weight : state.trained) places.emplace(weight, places.size());
  std::vector<Tensors> memory;
  for (const onnx::Weight* weight : weights) {
    const auto found = places.find(weight);
    // A replica's shard depends on the whole set of trained weights, so it cannot be kept.
    memory.push_back(found != places.end() && !state.options.shard_optimizer
                         ? state.optimizer_memory[found->second]
                         : Tensors());
  }
  std::vector<Grouped> grouped = group_weights(*state.options.optimizer, state.model, weights);
  return {std::move(weights), std::move(stored), std::move(grouped), std::move(memory),
          state.options.lora};
}

void swap_choice(Trainer::State& state, WeightChoice& choice) {
  state.trained.swap(choice.trained);
  state.is_stored.swap(choice.is_stored);
  state.optimizers.swap(choice.optimizers);
  state.optimizer_memory.swap(choice.optimizer_memory);
  state.options.lora.swap(choice.lora);
  ++state.model.edits;
  state.strategy->leave();
}

}  // namespace onnxgrad
