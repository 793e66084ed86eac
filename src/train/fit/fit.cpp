// Trainer::fit: the loop over epochs, with validation, early stopping, checkpoints and the report.
#include <algorithm>
#include <cmath>

#include "core/checksum.hpp"
#include "core/random.hpp"
#include "data/text/token_samples.hpp"
#include "options/schema.hpp"
#include "train/checkpoint/run_saver.hpp"
#include "train/defaults/preparation.hpp"
#include "train/distributed/config_check.hpp"
#include "train/fit/epoch_metrics.hpp"
#include "train/fit/frozen_features.hpp"
#include "train/fit/gradient_watch.hpp"
#include "train/fit/memory_check.hpp"
#include "train/optimizers/update.hpp"
#include "train/preprocessing.hpp"
#include "train/report/progress.hpp"
#include "train/report/report.hpp"
#include "train/reselection.hpp"

namespace onnxgrad {
namespace {

using State = Trainer::State;

/// Validates the options, compares them among replicas, and turns off progress except on rank 0.
FitOptions checked(FitOptions options, const State& state) {
  check_fields(options);
  if (options.validation && options.validation_share)
    fail("there is both validation data and a share to hold out");
  if (state.is_fitting) fail("fit is already running on this trainer");
  state.strategy->check_same([&] { return config_of(options); });
  options.progress = options.progress && state.strategy->is_leader();
  return options;
}

class Fit {
 public:
  Fit(Trainer& trainer, State& state, const Data& data, const FitOptions& options)
      : trainer_(trainer),
        state_(state),
        options_(checked(options, state)),
        saver_(trainer, state, data, options_),
        // A checkpoint says how the data was read, so it comes first.
        data_((saver_.resume(), prepare_run(state, data, options_))),
        labels_(state, loader_),
        watch_(state),
        features_(state) {
    if (!options.report.empty() && state.strategy->is_leader())
      report_.emplace(state, options_, data_);
    // Replicas can differ in their number of batches only with data of type Batches. One that runs
    // out goes on with empty batches, so the largest number counts.
    std::optional<int64_t> batches =
        loader_.batch_count() ? loader_.batch_count() : options.batches;
    if (const int64_t most = largest(batches.value_or(-1)); most >= 0) batches = most;
    std::optional<uint32_t> checksum;
    if (loader_.batch_count())
      checksum = crc_of(std::to_string(loader_.size()), loader_.samples().checksum());
    state.model.use([&] {
      const bool resumes = take_place(checksum);
      plan_rates(batches, resumes);
    });
  }
  ~Fit() {  // NOLINT(bugprone-exception-escape): only if memory has run out.
    const std::lock_guard lock(state_.model.mutex);
    state_.is_fitting = state_.is_quiet = false;
    follow_recipe(state_);
  }
  Fit(const Fit&) = delete;
  Fit& operator=(const Fit&) = delete;

  std::vector<Metrics> run() {
    try {
      state_.strategy->together("fit", [&] {
        if (epochs_done() < data_.epochs) check_memory(state_, loader_, data_.validation);
        while (epochs_done() < data_.epochs && !is_out_of_patience()) run_epoch();
      });
      if (keeps_best()) state_.owner.set(place_->best);
      state_.strategy->together("the end of fit", [&] {
        if (options_.on_end) options_.on_end();
        if (report_) report_->write(place_->history);
      });
    } catch (const Error& error) {
      save_after(error);
      throw;
    } catch (...) {
      saver_.save_early(false);
      throw;
    }
    saver_.finish();
    return state_.model.use([&] {
      std::vector<Metrics> history = std::move(place_->history);
      state_.place.reset();
      return history;
    });
  }

 private:
  int64_t epochs_done() const { return std::ssize(place_->history); }
  bool counts_tokens() const {
    return loader_.samples().kind == data::Samples::OfText && source_ == &loader_;
  }
  bool keeps_best() const { return options_.keep_best || options_.patience; }
  bool is_out_of_patience() const {
    return options_.patience && epochs_done() - place_->best_epoch >= *options_.patience;
  }

  /// Saves a run that `error` has ended. A failure to save must not hide that error.
  void save_after(const Error& error) try {
    const std::string_view cause = error.what();
    const auto says = [&](std::string_view words) { return cause.find(words) != cause.npos; };
    const bool is_in_data = says(": input \"") || says(": the batch's \"");
    const bool has_diverged = says(kUpdatesNotFinite) || (says(kLossNotFinite) && !is_in_data);
    // A run that diverges at once has learned nothing.
    if (trainer_.steps() > (has_diverged ? 2 : 0) || state_.strategy->was_interrupted())
      saver_.save_early(has_diverged);
  } catch (const Error& second) {
    if (second.what() != std::string_view(error.what()))
      tell(state_, fmt::format("the run could not be saved: {}", second.what()));
  }

  /// The maximum over the replicas. It is a collective.
  int64_t largest(int64_t own) const {
    for (const std::string& theirs : state_.strategy->gather("fit", std::to_string(own)))
      own = std::max<int64_t>(own, std::stoll(theirs));
    return own;
  }

  /// Sets up `place_`, the position within the run. Returns whether that continues a checkpoint's.
  bool take_place(std::optional<uint32_t> checksum) {
    const int64_t count = loader_.batch_count().value_or(0),
                  size = count > 0 ? loader_.batch_size() : 0;
    bool resumes = state_.resumes && state_.place;
    // If the checkpoint was trained on other data, restart its epoch, so that no sample is skipped
    // as already seen.
    const bool is_other_data =
        resumes && state_.place->data_checksum && state_.place->data_checksum != checksum;
    if (is_other_data) {
      resumes = std::ssize(state_.place->history) < data_.epochs;
      tell(state_,
           fmt::format("the checkpoint was trained on other data than {}, so {}", loader_.name(),
                       resumes ? "its epoch starts again" : "a new run starts from its weights"));
    }
    place_ = resumes ? &*state_.place : &state_.place.emplace();
    if (!resumes || is_other_data) place_->epoch = no_totals(state_);
    if (place_->epoch.batches > 0 && (place_->batch_size != size || place_->batch_count != count)) {
      fail("the checkpoint is part way through {} batches of {}, but {} has {} batches of {}",
           place_->batch_count, place_->batch_size, loader_.name(), count, size);
    }
    // The best loss so far stays valid only for the same data and metric, and if the best weights
    // were saved.
    if (is_other_data ||
        (epochs_done() > 0 &&
         place_->history.back().contains("val_loss") != data_.validation.has_value()) ||
        (options_.keep_best && place_->best.empty() && std::isfinite(place_->lowest))) {
      place_->lowest = INFINITY;
      place_->best_epoch = epochs_done();
      place_->best.clear();
    }
    if (options_.progress && epochs_done() > 0 && epochs_done() >= data_.epochs)
      tell(state_, fmt::format("the checkpoint has had {} epochs already, so none is left to train",
                               epochs_done()));
    place_->batch_size = size;
    place_->batch_count = count;
    place_->data_checksum = checksum;
    // Put the schedule where the finished epochs would have left it, had they used this data.
    if (!resumes || is_other_data)
      state_.lr.origin = std::max<int64_t>(state_.steps - epochs_done() * updates_in(count), 0);
    return resumes;
  }

  int64_t updates_in(int64_t batches) const {
    return ceil_div(batches, std::min(state_.options.accumulate, kMaxElements));
  }

  void plan_rates(std::optional<int64_t> batches, bool resumes) {
    if (state_.lr.is_open() && !batches)
      fail("the schedule needs `steps`, since the number of batches is not known");
    std::optional<int64_t> updates;
    if (batches) updates = std::min(data_.epochs, int64_t{1} << 30) * updates_in(*batches);
    std::optional<Recipe>& recipe = state_.recipe;
    if (recipe && (!resumes || (recipe->decays && !updates)))
      recipe->plan(updates,
                   place_->batch_size * std::min<int64_t>(state_.options.accumulate, 1 << 20));
    // Cap batch norm's momentum. Running statistics must forget their initial values within the
    // run, or the export would use stale ones.
    const double momentum =
        std::max(1 - 10 / static_cast<double>(std::max<int64_t>(updates.value_or(1), 1)),
                 recipe ? 0.5 : 0.9F);
    state_.model.edits +=
        std::exchange(state_.max_momentum, momentum) != momentum && has_statistics() ? 1 : 0;
    state_.resumes = false;
    state_.is_fitting = true;
    state_.is_quiet = !options_.progress;
    follow_recipe(state_);
    if (state_.lr.is_open()) state_.lr.length = updates.value_or(0);
    if (!recipe || !std::isnan(state_.lr.chosen)) return;
    data_.choices.push_back(fmt::format(
        "recipe for {} weights: AdamW at about {:.2g}{}{} (--lr and --batch-size give others)",
        recipe->is_pretrained ? "trained" : "untrained", recipe->peak_lr,
        state_.lr.is_planned() && recipe->decays
            ? fmt::format(", which rises for {} of {} updates and then falls to 0", recipe->warmup,
                          state_.lr.length)
            : "",
        place_->batch_size > 0 ? fmt::format(", in batches of {}", place_->batch_size) : ""));
    if (options_.progress) tell(state_, data_.choices.back());
  }

  bool has_statistics() const {
    return std::ranges::count(state_.model.weights.all(), onnx::Weight::Statistic,
                              &onnx::Weight::kind) != 0;
  }

  Metrics training_metrics() const {
    return state_.model.use([&] {
      Metrics metrics = metrics_of(state_, place_->epoch);
      // The cached count avoids a wait for the device. The end of each epoch refreshes it.
      if (const int64_t count = state_.nonfinite.last_total(); count > 0)
        metrics["nonfinite_steps"] = static_cast<double>(count);
      if (!state_.scaler.is_active()) return metrics;
      metrics["loss_scale"] = state_.scaler.scale();
      metrics["skipped_steps"] = static_cast<double>(state_.scaler.skipped);
      return metrics;
    });
  }

  Metrics batch_metrics() const {
    Metrics metrics = training_metrics();
    metrics.insert(
        {{"epoch", epochs_done() + 1}, {"epochs", data_.epochs}, {"batch", place_->epoch.batches}});
    if (loader_.batch_count()) metrics.emplace("batches", *loader_.batch_count());
    return metrics;
  }

  /// A model that is trained on arrays gets an entry for its task only if that cannot be guessed.
  void remember_data() const {
    data::Preprocessing found = loader_.samples().preprocessing;
    const Task* task = task_in_use(state_, loader_.samples());
    if (task != nullptr && task->has_head && state_.options.loss.name != "sum" &&
        state_.options.loss.options.text("output").empty() &&
        (loader_.samples().kind != data::Samples::OfArrays || task != &task_of_model(state_.model)))
      found.task = {std::string(task->name)};
    remember(state_.model.proto, found);
  }

  /// Returns the number of samples.
  int64_t step(const Tensors& batch) {
    Totals& totals = place_->epoch;
    int64_t samples = 0;
    on_next_batch(state_, loader_, totals, [&] {
      const Timing timing(state_.runner.programs, report_ && report_->wants_times());
      const double lr = state_.lr.after(state_.steps), scale = state_.scaler.scale();
      const std::vector<Tensor>& results = state_.run(Purpose::Step, batch, {});
      const double loss = results[result::kLoss].item();
      if (std::isfinite(loss)) add_results(results, totals);
      totals.had_no_loss = totals.had_no_loss || !std::isfinite(loss);
      ++totals.batches;
      watch_.after_step(batch);
      if (!std::exchange(has_stepped_, true)) {
        remember_data();
        if (options_.progress && state_.inputs.predicts_next_token)
          tell(state_, "each position learns to predict the next token");
      }
      if (report_) report_->add_step(loss, lr, scale);
      samples = state_.strategy->samples();
    });
    return samples;
  }

  const data::Loader& with_features(const data::Loader& loader) {
    return data_.epochs > 1 ? features_.of(loader, &loader == &loader_, options_.between_steps)
                            : loader;
  }

  void train(Progress& progress) {
    Totals& totals = place_->epoch;
    const uint64_t shuffle_key = random_bits(~state_.options.seed, state_.epochs);
    const Tensors nothing;
    const NextBatch next = source_->start(shuffle_key, totals.batches);
    for (std::optional<Tensors> batch = next(); largest(batch ? 1 : 0) > 0;
         batch = batch ? next() : batch) {
      if (options_.between_steps) options_.between_steps();
      const int64_t before = trainer_.steps();
      const int64_t samples = step(batch ? *batch : nothing);
      // Replicas have about as many tokens each.
      progress.update(
          totals.batches,
          counts_tokens() && batch ? data::tokens_in(*batch) * state_.strategy->size() : samples,
          training_metrics());
      if (options_.on_batch) options_.on_batch(batch_metrics());
      if (const int64_t steps = trainer_.steps();
          options_.checkpoint_every && steps != before && steps % *options_.checkpoint_every == 0)
        saver_.save();
    }
    require_batches(loader_, totals);
    require_labels(state_, loader_, totals);
    state_.model.use([&] {
      if (state_.accumulator.pending > 0) state_.strategy->apply_pending();
      watch_.after_epoch(epochs_done() + 1 == data_.epochs);
    });
  }

  void run_epoch() {
    const int64_t epoch = epochs_done() + 1;
    source_ = &with_features(loader_);
    Progress progress(options_.progress, fmt::format("epoch {}/{}", epoch, data_.epochs),
                      loader_.batch_count(), counts_tokens() ? "tokens" : "samples");
    train(progress);
    Metrics metrics = training_metrics();
    Findings findings;
    Metrics on_some;  // Of the training data, for a report without validation.
    if (data_.validation) {
      for (const auto& [name, value] :
           measured(state_, with_features(*data_.validation), options_.between_steps, findings))
        metrics["val_" + name] = value;
    } else if (!options_.report.empty() && loader_.batch_count() &&
               state_.objective.judged() != nullptr) {
      on_some = measured(state_, loader_.some(Report::kSamples), options_.between_steps, findings);
    }
    progress.finish(metrics);
    metrics["epoch"] = static_cast<double>(epoch);
    state_.model.use([&] { record(metrics); });
    saver_.save();
    if (report_) {
      report_->add_epoch(place_->history, std::move(findings), on_some,
                         !keeps_best() || place_->best_epoch == epoch);
    }
    if (options_.on_epoch) options_.on_epoch(metrics);
  }

  void record(const Metrics& metrics) {
    place_->history.push_back(metrics);
    place_->epoch = no_totals(state_);
    ++state_.epochs;
    const double watched = metrics.at(data_.validation ? "val_loss" : "loss");
    if (!(watched < place_->lowest)) return;
    place_->lowest = watched;
    place_->best_epoch = epochs_done();
    place_->best.clear();
    if (keeps_best()) keep_weights();
  }

  void keep_weights() {
    std::vector<Tensor> weights, copies;
    for (const onnx::Weight& weight : state_.model.weights.all()) {
      if (weight.leader != nullptr ||
          (weight.kind != onnx::Weight::Statistic && !contains(state_.trained, &weight)))
        continue;
      const Tensor& own = weights.emplace_back(weight.storage());
      copies.push_back(place_->best[weight.name] = zeros_like(own, own.dtype()));
    }
    make_room_for(copies, state_.options.shard_weights ? 0 : state_.options.max_memory);
    for (size_t i = 0; i < copies.size(); ++i) copies[i].copy_from(weights[i]);
  }

  Trainer& trainer_;
  State& state_;
  const FitOptions options_;
  RunSaver saver_;
  RunData data_;
  const data::Loader& loader_ = data_.training;
  const data::Loader* source_ = &loader_;  // Of this epoch's batches.
  UsingLabels labels_;
  GradientWatch watch_;
  FrozenFeatures features_;
  std::optional<Report> report_;
  FitPlace* place_ = nullptr;  // The state's.
  bool has_stepped_ = false;
};

}  // namespace

std::vector<Metrics> Trainer::fit(const Data& data, const FitOptions& options) {
  std::optional<Fit> fit;
  state_->strategy->together("starting fit", [&] { fit.emplace(*this, *state_, data, options); });
  return fit->run();
}

}  // namespace onnxgrad
