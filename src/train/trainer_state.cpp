// Constructs a trainer's state, and does the checks and bookkeeping around each of its runs.
#include "train/trainer_state.hpp"

#include <cstring>

#include "core/narrow.hpp"
#include "core/paging.hpp"
#include "tasks/task.hpp"
#include "train/optimizers/update.hpp"
#include "train/preprocessing.hpp"
#include "train/reselection.hpp"

namespace onnxgrad {
namespace {

bool has_half_gradients(Precision precision, const std::vector<const onnx::Weight*>& trained) {
  const auto is_half = [](const onnx::Weight* weight) {
    return weight->proto->dtype == DType::Float16;
  };
  return precision == Precision::Fp16 ||
         (precision == Precision::Fp32 && std::ranges::any_of(trained, is_half));
}

/// `choice` is "fp32" or "bf16". A float64 stays as it is.
DType held_type(DType stored, const std::string& choice) {
  return wide(stored) == DType::Float32 && choice == "bf16" ? DType::BFloat16 : wide(stored);
}

TrainerOptions completed_options(TrainerOptions options, const Model::State& model) {
  options.choose_lr = options.choose_lr || !options.optimizer;
  options.choose_weight_decay = options.choose_weight_decay || !options.optimizer;
  options.optimizer = completed(options.optimizer.value_or(Optimizer()));
  options.loss = completed(options.loss);
  if (options.choose_lr && options.optimizer->name != "adamw")
    fail("a learning rate can be chosen only for AdamW");
  validate(options.loss_scale);
  check_fields(options);
  if (options.shard_optimizer && !options.distributed) fail("shard_optimizer needs distributed");
  if (options.shard_weights && !options.distributed) fail("shard_weights needs distributed");
  if (options.shard_weights && model.gpu) fail("shard_weights is not supported on a GPU");
  options.shard_optimizer = options.shard_optimizer || options.shard_weights;
  if (!options.max_memory) options.max_memory = model.loaded_with.max_memory;
  return options;
}

/// A quantized file without any float weight gets LoRA, where it would else be refused.
bool needs_lora_at_once(const Model::State& model, const TrainerOptions& options) {
  return options.choose_lr && !options.lora && options.trainable.empty() &&
         std::ranges::count(model.weights.all(), onnx::Weight::Parameter, &onnx::Weight::kind) ==
             0 &&
         model.adapters.empty() && is_mostly_quantized(model);
}

}  // namespace

Trainer::State::State(const Model& handle, const TrainerOptions& given, Replicas* replicas)
    : owner(handle),
      model(handle.state()),
      options(completed_options(given, model)),
      has_own_lora(needs_lora_at_once(model, options)),
      objective(options.loss, model.proto.graph),
      trained([&] {
        if (has_own_lora) options.lora.emplace();
        return select_weights(model, options);
      }()),
      optimizers(group_weights(*options.optimizer, model, trained)),
      optimizer_memory(trained.size()),
      scaler(given.loss_scale, has_half_gradients(given.precision, trained), model.proto.graph),
      lr(*options.optimizer),
      strategy(replicas != nullptr ? distributed_strategy(*this, *replicas)
                                   : std::make_unique<Strategy>(*this)) {
  follow_model(*this);
  strategy->join();  // The recipe then sees the same weights on all.
  if (options.choose_lr) recipe = choose_recipe(model, trained);
  follow_recipe(*this);
}

void Trainer::State::check_current() const {
  if (heads != model.heads)
    fail("its head was replaced after this trainer was made: make a new trainer");
}

data::Wanted Trainer::State::wanted_data(bool is_training) const {
  data::Wanted wanted = wanted_by(model);
  wanted.inputs = inputs.declared;
  wanted.labels = objective.keys();
  wanted.is_training = is_training;
  wanted.is_for_validation = !is_training;
  if (const LossTerm* judged = objective.judged()) {
    wanted.outputs = outputs_per_sample(model, judged->output().name);
    wanted.takes_classes = judged->takes_classes() && judged->keys()[0] == wanted.labels[0];
    wanted.ignore_index = judged->ignore_index();
  } else {
    wanted.preprocessing.classes.clear();
  }
  return wanted;
}

std::vector<Tensor>& Trainer::State::run(Purpose purpose, const Tensors& batch,
                                         const Tensors& output_gradients) {
  check_current();
  if (purpose == Purpose::Step && !is_fitting && lr.lacks_steps(steps))
    fail("the schedule has no `steps`, and only `fit` can fill that in. Give it some, or set `lr`");
  strategy->join();
  if (purpose != Purpose::Evaluate) hold_weights();
  if (purpose == Purpose::Step && nonfinite.has_too_many_in_a_row()) {
    nonfinite.reset(nonfinite.total());
    runner.fail_on_gradients(batch,
                             fmt::format("{} steps in a row", NonfiniteUpdates::kMostInARow));
  }
  inputs.begin(purpose, output_gradients);
  strategy->run(batch);
  return runner.results;
}

void Trainer::State::hold_weights() {
  if (held_revision == model.revision()) return;
  for (const onnx::Weight* weight : trained) {
    if (!options.shard_weights && Pageable::home_of(weight->storage()) == Pageable::Replicas)
      fail("its weights are sharded, so only a trainer with shard_weights can train them");
  }
  for (const onnx::Weight* weight : trained) {
    model.store_as(*weight, held_type(weight->storage().dtype(), options.weights),
                   options.max_memory);
    runner.drop_stale_programs();  // They would keep the old memory.
  }
  strategy->shard_weights();
  held_revision = model.revision();
}

DType Trainer::State::memory_type(DType stored) const {
  return held_type(stored, options.optimizer_state);
}

void Trainer::State::forget_optimizer() {
  strategy->forget_pending();
  steps_remembered = 0;
  for (const Tensors& memory : optimizer_memory) {
    for (const auto& [name, tensor] : memory) std::memset(tensor.data(), 0, tensor.bytes());
  }
}

void Trainer::State::record_update(bool was_applied) {
  nonfinite.note_update();
  for (size_t i = 0; steps_remembered == 0 && i < trained.size(); ++i) {
    if (model.weights.find(trained[i]->name) == trained[i])
      model.weights.mark_as_trained(*trained[i]);
  }
  steps += was_applied ? 1 : 0;
  steps_remembered += was_applied ? 1 : 0;
  scaler.record(was_applied);
}

}  // namespace onnxgrad
