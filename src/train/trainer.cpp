// Trainer's public methods for single steps, export, profiling and settings. `fit` and `evaluate`
// are in fit/, and saving and restoring in checkpoint/.
#include "onnx/edit/standard_form.hpp"
#include "onnx/parameters/parameter_rules.hpp"
#include "runtime/replicas.hpp"
#include "train/folder/output.hpp"
#include "train/reselection.hpp"

namespace onnxgrad {

namespace {

/// If construction fails, the LoRA adapters that it added are removed from the model.
std::shared_ptr<Trainer::State> make_state(const Model& handle, const TrainerOptions& options,
                                           Replicas* replicas) {
  const std::function<void()> undo = options.lora ? handle.state().snapshot() : [] {};
  try {
    return std::make_shared<Trainer::State>(handle, options, replicas);
  } catch (...) {
    undo();
    throw;
  }
}

/// Runs `work` under the model's mutex. If it raises on one replica, it raises on all.
template <class Work>
void use_together(Trainer::State& state, std::string_view purpose, const Work& work) {
  state.strategy->together(purpose, [&] { state.model.use(work); });
}

onnx::ModelProto exported(Trainer::State& state) {
  Model::State& model = state.model;
  model.arena.release();  // Weights that are merged or widened take its place.
  model.make_room_for_writing(state.runner.programs.bound());
  onnx::ModelProto result = onnx::standard_form(onnx::inference_form(onnx::merge_adapters(
      model.proto, model.weights, model.adapters, evaluator_on(model.device.host()))));
  // Record the constants that were trained by name, so that the exported file loads with them as
  // parameters.
  std::vector<std::string> names;
  for (const onnx::Weight* weight : state.trained) {
    if (weight->kind == onnx::Weight::Other && weight->was_trained) names.push_back(weight->name);
  }
  onnx::store_decision(result, onnx::kTrainedKey, names);
  return result;
}

}  // namespace

Trainer::Trainer(const Model& model, const TrainerOptions& options) {
  Replicas* const replicas =
      options.distributed && Replicas::world().size() > 1 ? &Replicas::world() : nullptr;
  const auto make = [&] {
    model.state().use([&] { state_ = make_state(model, options, replicas); });
  };
  replicas != nullptr ? replicas->together("making a trainer", make) : make();
}

double Trainer::step(const Tensors& batch, const Tensors& output_gradients) {
  double loss = 0;
  use_together(*state_, "a step", [&] {
    loss = state_->run(Purpose::Step, batch, output_gradients)[result::kLoss].item();
  });
  return loss;
}

Tensors Trainer::gradients(const Tensors& batch, const Tensors& output_gradients) {
  Tensors gradients;
  use_together(*state_, "gradients", [&] {
    std::vector<Tensor>& results = state_->run(Purpose::Gradients, batch, output_gradients);
    size_t slot = result::kFirstGradient;
    // Taken out, so that the next run does not write over them.
    for (const onnx::Weight* weight : state_->trained)
      gradients[weight->name] = std::exchange(results[slot++], {});
  });
  return gradients;
}

void Trainer::export_model(const std::filesystem::path& path) const {
  if (!state_->strategy->is_leader()) return;
  const std::lock_guard lock(state_->model.mutex);
  write_output(state_->model, within(path.string(), [&] { return exported(*state_); }), path);
}

void Trainer::check_export(const std::filesystem::path& path) const {
  const std::lock_guard lock(state_->model.mutex);
  if (state_->strategy->is_leader())
    check_output(
        state_->model, [&] { return exported(*state_); }, path);
}

std::string Trainer::export_bytes() const {
  return state_->model.use([&] { return onnx::serialize_model(exported(*state_)); });
}

void Trainer::reset() {
  state_->model.use([&] {
    state_->forget_optimizer();
    state_->resumes = false;
  });
}

Model Trainer::model() const { return state_->owner; }

int Trainer::rank() const { return state_->strategy->rank(); }

int Trainer::replicas() const { return state_->strategy->size(); }

Loss Trainer::loss() const {
  return state_->model.use([&] { return state_->objective.loss(); });
}

std::vector<std::string> Trainer::trainable() const {
  std::vector<std::string> names;
  for (const onnx::Weight* weight : state_->trained) names.push_back(weight->name);
  return names;
}

int64_t Trainer::trainable_size() const {
  int64_t size = 0;
  for (const onnx::Weight* weight : state_->trained) size += weight->storage().size();
  return size;
}

int64_t Trainer::steps() const {
  return state_->model.use([&] { return state_->steps; });
}

int64_t Trainer::skipped_steps() const {
  return state_->model.use([&] { return state_->scaler.skipped; });
}

int64_t Trainer::nonfinite_steps() const {
  return state_->model.use([&] { return state_->nonfinite.total(); });
}

double Trainer::loss_scale() const {
  return state_->model.use([&] { return state_->scaler.scale(); });
}

double Trainer::lr() const {
  return state_->model.use([&] { return state_->lr.after(state_->steps); });
}

void Trainer::set_lr(double lr) {
  validate(Optimizer{"sgd", {{"lr", lr}}});
  state_->model.use([&] {
    state_->lr.chosen = lr;
    if (state_->steps > 0) return;
    // Before the first update, it is as if the optimizer had been given that rate.
    state_->recipe.reset();
    follow_recipe(*state_);
  });
}

std::vector<KernelTime> Trainer::profile(const Tensors& batch, int repeats) {
  if (replicas() > 1) fail("a trainer among replicas cannot be profiled");
  return state_->model.use([&] {
    state_->run(Purpose::Step, batch, {});
    std::vector<KernelTime> times = state_->runner.kernel_times();
    for (int repeat = 0; repeat < repeats; ++repeat) {
      const Timing timing(state_->runner.programs);
      state_->run(Purpose::Step, batch, {});
      const std::vector<double>& seconds = state_->runner.programs.latest().launch_seconds;
      if (seconds.size() != times.size())
        fail("the steps took different branches, so they cannot be profiled");
      for (size_t i = 0; i < times.size(); ++i) times[i].seconds += seconds[i] / repeats;
    }
    return times;
  });
}

size_t Trainer::activation_bytes() const {
  const std::lock_guard lock(state_->model.mutex);
  return state_->runner.programs.size() == 0 ? 0
                                             : state_->runner.programs.latest().activation_bytes();
}

size_t Trainer::optimizer_bytes() const {
  const std::lock_guard lock(state_->model.mutex);
  size_t total = 0;
  for (const Tensors& memory : state_->optimizer_memory) {
    for (const auto& entry : memory) total += entry.second.bytes();
  }
  return total;
}

size_t Trainer::arena_bytes() const {
  const std::lock_guard lock(state_->model.mutex);
  return state_->runner.programs.size() == 0 ? 0 : state_->runner.programs.latest().arena_bytes();
}

}  // namespace onnxgrad
