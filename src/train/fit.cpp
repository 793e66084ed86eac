// Whole passes over data.
#include <cmath>
#include <limits>

#include "core/random.hpp"
#include "data/loader.hpp"
#include "train/progress.hpp"
#include "train/trainer_state.hpp"

namespace onnxgrad {
namespace {

using State = Trainer::State;

struct Totals {
  double loss = 0, weight = 0, correct = 0, counted = 0;
  int64_t batches = 0;
  Metrics scaling;
  bool had_no_loss = false;  // In some skipped step.

  double mean_loss() const { return weight > 0 ? loss / weight : had_no_loss ? NAN : 0; }
};

Metrics metrics_of(const Totals& totals, const std::string& prefix) {
  Metrics metrics = totals.scaling;
  metrics[prefix + "loss"] = totals.mean_loss();
  if (totals.counted > 0) metrics[prefix + "accuracy"] = totals.correct / totals.counted;
  return metrics;
}

void add_batch(State& state, State::Task task, const data::Loader& loader, const Tensors& batch,
               Totals& totals) {
  within(fmt::format("{}, batch {}", loader.name(), ++totals.batches), [&] {
    state.model.use([&] {
      const std::vector<Tensor>& results = state.run(task, batch, {});
      const double loss = results[State::LossValue].item();
      if (task == State::Task::Step && state.scaler.is_active()) {
        totals.scaling = {{"loss_scale", state.scaler.scale()},
                          {"skipped_steps", static_cast<double>(state.scaler.skipped_steps())}};
        totals.had_no_loss = totals.had_no_loss || !std::isfinite(loss);
        if (!std::isfinite(loss)) return;
      }
      totals.loss += loss * results[State::LossWeight].item();
      totals.weight += results[State::LossWeight].item();
      if (results.size() <= State::Counted) return;
      totals.correct += results[State::Correct].item();
      totals.counted += results[State::Counted].item();
    });
  });
}

/// The model is free between batches, for callbacks and other threads.
Totals run_pass(State& state, State::Task task, const data::Loader& loader,
                const std::function<void()>& between_steps, Progress* progress = nullptr) {
  std::optional<uint64_t> shuffle_key;
  if (task == State::Task::Step) {
    shuffle_key = state.model.use([&] { return random_bits(~state.options.seed, state.epochs++); });
  }
  Totals totals;
  for (const NextBatch next = loader.start(shuffle_key);
       const std::optional<Tensors> batch = next();) {
    if (between_steps) between_steps();
    add_batch(state, task, loader, *batch, totals);
    if (progress != nullptr) progress->update(totals.batches, metrics_of(totals, ""));
  }
  if (totals.batches == 0) {
    fail("{} gave no batches. An iterator can be read only once: for more passes, give a list",
         loader.name());
  }
  return totals;
}

/// Copies of all that training changes in the model.
Tensors snapshot(const State& state) {
  return state.model.use([&] {
    Tensors copies;
    for (const onnx::Weight& weight : state.model.weights.all()) {
      if (weight.kind == onnx::Weight::Statistic || contains(state.trained, &weight)) {
        copies[weight.name] = weight.storage().clone();
      }
    }
    return copies;
  });
}

}  // namespace

Metrics Trainer::evaluate(const Data& data, int64_t batch_size,
                          const std::function<void()>& between_steps) {
  const data::Loader loader(data, state_->batch_keys(), batch_size, "the data");
  return metrics_of(run_pass(*state_, State::Task::Evaluate, loader, between_steps), "");
}

std::vector<Metrics> Trainer::fit(const Data& data, const FitOptions& options) {
  if (options.epochs < 0) fail("epochs must not be negative, but is {}", options.epochs);
  if (options.patience.value_or(1) < 1)
    fail("patience must be at least 1, but is {}", options.patience.value_or(1));
  const data::Loader loader(data, state_->batch_keys(), options.batch_size, "the data");
  std::optional<data::Loader> validation;
  if (options.validation) {
    validation.emplace(*options.validation, state_->batch_keys(), options.batch_size,
                       "the validation data");
    // Validation data that does not fit should not take an epoch to show.
    Totals unused;
    if (validation->batch_count()) {
      add_batch(*state_, State::Task::Evaluate, *validation,
                validation->start({})().value_or(Tensors()), unused);
    }
  }
  std::vector<Metrics> history;
  Tensors best;
  double lowest = std::numeric_limits<double>::infinity();
  for (int64_t epoch = 1, best_epoch = 0; epoch <= options.epochs; ++epoch) {
    Progress progress(options.progress, fmt::format("epoch {}/{}", epoch, options.epochs),
                      loader.batch_count());
    Metrics metrics = metrics_of(
        run_pass(*state_, State::Task::Step, loader, options.between_steps, &progress), "");
    if (validation) {
      metrics.merge(metrics_of(
          run_pass(*state_, State::Task::Evaluate, *validation, options.between_steps), "val_"));
    }
    progress.finish(metrics);
    metrics["epoch"] = static_cast<double>(epoch);
    if (const double watched = metrics[validation ? "val_loss" : "loss"]; watched < lowest) {
      lowest = watched;
      best_epoch = epoch;
      if (options.keep_best) best = snapshot(*state_);
    }
    history.push_back(metrics);
    if (options.on_epoch) options.on_epoch(metrics);
    if (options.patience && epoch - best_epoch >= *options.patience) break;
  }
  state_->owner.set(best);
  return history;
}

}  // namespace onnxgrad
