// The C interface's onnxgrad_trainer_* functions, which wrap Trainer.
#include <cmath>

#include "core/interrupt.hpp"
#include "handles.hpp"

using namespace onnxgrad;
using namespace onnxgrad::c;
using settings::Topic;

namespace {

Trainer trainer_in(const onnxgrad_trainer* handle) { return needed(handle, "trainer")->trainer; }

Tensors perhaps(const onnxgrad_tensors* handle) {
  return handle == nullptr ? Tensors() : handle->tensors;
}

std::function<void()> stop_if_cancelled(onnxgrad_trainer* handle) {
  return [handle] {
    if (handle->is_cancelled.exchange(false)) throw Cancelled();
  };
}

Tensors as_scalars(const Metrics& metrics) {
  Tensors tensors;
  for (const auto& [name, value] : metrics) tensors[name] = Tensor::scalar(DType::Float64, value);
  return tensors;
}

std::function<void(const Metrics&)> calling(onnxgrad_on_epoch callback, void* context) {
  if (callback == nullptr) return {};
  return [=](const Metrics& metrics) {
    const onnxgrad_tensors scalars{as_scalars(metrics)};
    callback(&scalars, context);
  };
}

/// One array over the epochs for each metric. A resumed run may have metrics that its first epochs
/// lack, and those are NaN.
Tensors as_columns(const std::vector<Metrics>& history) {
  std::map<std::string, std::vector<double>> columns;
  for (size_t epoch = 0; epoch < history.size(); ++epoch) {
    for (const auto& [name, value] : history[epoch])
      columns.try_emplace(name, history.size(), NAN).first->second[epoch] = value;
  }
  Tensors tensors;
  for (const auto& [name, column] : columns)
    tensors[name] = Tensor::from({std::ssize(column)}, column);
  return tensors;
}

}  // namespace

onnxgrad_error* onnxgrad_trainer_create(onnxgrad_model* model, const onnxgrad_options* options,
                                        onnxgrad_trainer** trainer) {
  return made(trainer, [&] {
    const settings::Settings given =
        settings_for(options, "creating a trainer",
                     {Topic::Loss, Topic::Optimizer, Topic::Step, Topic::Selection,
                      Topic::Precision, Topic::Replicas});
    return Trainer(needed(model, "model")->model, trainer_options(given));
  });
}

onnxgrad_error* onnxgrad_trainer_step(onnxgrad_trainer* trainer, const onnxgrad_tensors* batch,
                                      const onnxgrad_tensors* output_gradients, double* loss) {
  return guarded([&] {
    give(loss, trainer_in(trainer).step(tensors_in(batch, "batch"), perhaps(output_gradients)));
  });
}

onnxgrad_error* onnxgrad_trainer_gradients(onnxgrad_trainer* trainer, const onnxgrad_tensors* batch,
                                           const onnxgrad_tensors* output_gradients,
                                           onnxgrad_tensors** gradients) {
  return made(gradients, [&] {
    return contiguous(
        trainer_in(trainer).gradients(tensors_in(batch, "batch"), perhaps(output_gradients)));
  });
}

onnxgrad_error* onnxgrad_trainer_fit(onnxgrad_trainer* trainer, const onnxgrad_data* data,
                                     const onnxgrad_data* validation,
                                     const onnxgrad_options* options, onnxgrad_on_epoch on_epoch,
                                     void* context, onnxgrad_tensors** history) {
  const auto fit = [&] {
    FitOptions chosen =
        fit_options(settings_for(options, "fit", {Topic::BatchSize, Topic::Fitting}));
    if (validation != nullptr && chosen.validation) fail("the validation data is given twice");
    if (validation != nullptr) chosen.validation = validation->data;
    chosen.between_steps = stop_if_cancelled(trainer);
    const InterruptScope interrupts(chosen.between_steps);
    chosen.on_epoch = calling(on_epoch, context);
    chosen.on_batch = needed(trainer, "trainer")->on_batch;
    return as_columns(trainer_in(trainer).fit(needed(data, "data")->data, chosen));
  };
  return history == nullptr ? guarded(fit) : made(history, fit);
}

onnxgrad_error* onnxgrad_trainer_watch(onnxgrad_trainer* trainer, onnxgrad_on_epoch on_batch,
                                       void* context) {
  return guarded([&] { needed(trainer, "trainer")->on_batch = calling(on_batch, context); });
}

onnxgrad_error* onnxgrad_trainer_evaluate(onnxgrad_trainer* trainer, const onnxgrad_data* data,
                                          const onnxgrad_options* options,
                                          onnxgrad_tensors** metrics) {
  return made(metrics, [&] {
    const InterruptScope interrupts(stop_if_cancelled(trainer));
    const std::optional<int64_t> size =
        settings_for(options, "evaluate", {Topic::BatchSize}).fit.batch_size;
    return as_scalars(
        trainer_in(trainer).evaluate(needed(data, "data")->data, size, stop_if_cancelled(trainer)));
  });
}

void onnxgrad_trainer_cancel(onnxgrad_trainer* trainer) {
  if (trainer != nullptr) trainer->is_cancelled = true;
}

void onnxgrad_trainer_uncancel(onnxgrad_trainer* trainer) {
  if (trainer != nullptr) trainer->is_cancelled = false;
}

onnxgrad_error* onnxgrad_trainer_save(const onnxgrad_trainer* trainer, const char* path) {
  return guarded([&] { trainer_in(trainer).save(needed(path, "path")); });
}

onnxgrad_error* onnxgrad_trainer_save_bytes(const onnxgrad_trainer* trainer,
                                            onnxgrad_bytes** bytes) {
  return made(bytes, [&] { return trainer_in(trainer).save_bytes(); });
}

onnxgrad_error* onnxgrad_trainer_restore(onnxgrad_trainer* trainer, const char* path) {
  return guarded([&] { trainer_in(trainer).restore(needed(path, "path")); });
}

onnxgrad_error* onnxgrad_trainer_restore_bytes(onnxgrad_trainer* trainer, const void* bytes,
                                               size_t size) {
  return guarded([&] { trainer_in(trainer).restore_bytes(bytes_at(bytes, size)); });
}

onnxgrad_error* onnxgrad_trainer_export(const onnxgrad_trainer* trainer, const char* path) {
  return guarded([&] { trainer_in(trainer).export_model(needed(path, "path")); });
}

onnxgrad_error* onnxgrad_trainer_export_bytes(const onnxgrad_trainer* trainer,
                                              onnxgrad_bytes** bytes) {
  return made(bytes, [&] { return trainer_in(trainer).export_bytes(); });
}

onnxgrad_error* onnxgrad_trainer_get(const onnxgrad_trainer* trainer, const char* key,
                                     double* value) {
  return guarded([&] {
    const Trainer owner = trainer_in(trainer);
    const Metrics all{{"steps", owner.steps()},
                      {"skipped_steps", owner.skipped_steps()},
                      {"nonfinite_steps", owner.nonfinite_steps()},
                      {"loss_scale", owner.loss_scale()},
                      {"arena_bytes", owner.arena_bytes()},
                      {"rank", owner.rank()},
                      {"replicas", owner.replicas()}};
    if (needed(key, "key") != std::string_view("lr") && !all.contains(key)) {
      fail("a trainer has no \"{}\": it has {}", key,
           choices_for(key, {"steps", "skipped_steps", "nonfinite_steps", "loss_scale", "lr",
                             "arena_bytes", "rank", "replicas"}));
    }
    *needed(value, "value") = all.contains(key) ? all.at(key) : owner.lr();
  });
}

onnxgrad_error* onnxgrad_trainer_set_lr(onnxgrad_trainer* trainer, double lr) {
  return guarded([&] { trainer_in(trainer).set_lr(lr); });
}

onnxgrad_error* onnxgrad_trainer_reset(onnxgrad_trainer* trainer) {
  return guarded([&] { trainer_in(trainer).reset(); });
}

void onnxgrad_trainer_release(onnxgrad_trainer* trainer) { delete trainer; }
