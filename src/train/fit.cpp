// Epochs, with their validation, checkpoints and report.
#include <algorithm>
#include <cmath>

#include "core/files.hpp"
#include "core/random.hpp"
#include "core/text.hpp"
#include "train/agreement.hpp"
#include "train/conventions.hpp"
#include "train/passes.hpp"
#include "train/progress.hpp"
#include "train/report.hpp"

namespace onnxgrad {
namespace {

using State = Trainer::State;

/// Of a weight's storage, which has no gaps.
bool has_nan(const Tensor& storage) {
  const auto scan = [&](const auto* values) {
    return std::any_of(values, values + storage.size(), [](auto x) { return std::isnan(x); });
  };
  return storage.dtype() == DType::Float64 ? scan(storage.data<double>())
                                           : scan(storage.data<float>());
}

/// As this replica is to follow them.
FitOptions checked(FitOptions options, const State& state) {
  if (options.epochs < 0) fail("epochs must not be negative, but is {}", options.epochs);
  for (const auto& [name, value] :
       {std::pair("patience", options.patience), {"checkpoint_every", options.checkpoint_every}}) {
    if (value.value_or(1) < 1) fail("{} must be at least 1, but is {}", name, value.value_or(1));
  }
  if (options.checkpoint.empty() && (options.resume || options.checkpoint_every))
    fail("{} needs a checkpoint's path", options.resume ? "resume" : "checkpoint_every");
  if (options.validation && options.validation_share)
    fail("there is both validation data and a share to hold out");
  // A path that cannot be written should not take an epoch to show.
  for (const std::filesystem::path& path : {options.checkpoint, options.report}) {
    if (!path.empty() && state.is_leader()) const AtomicFile trial(path);
  }
  if (state.replicas != nullptr) agree_on(*state.replicas, clauses_of(options));
  options.progress = options.progress && state.is_leader();
  return options;
}

/// A path of the same kind as the training data's is read with its options.
Data read_like(const Data& data, const Data& training) {
  const auto* path = std::get_if<std::filesystem::path>(&data);
  const auto* dataset = std::get_if<Dataset>(&training);
  std::error_code ignored;
  if (path == nullptr || dataset == nullptr || holds_arrays(*path) ||
      is_directory(*path, ignored) != is_directory(dataset->path, ignored))
    return data;
  Dataset alike = *dataset;
  alike.path = *path;
  return alike;
}

class Fit {
 public:
  Fit(Trainer& trainer, State& state, const Data& data, const FitOptions& options)
      : trainer_(trainer),
        state_(state),
        options_(checked(options, state)),
        wanted_(resume()),
        loader_(open_loader(state, data, wanted_, options.batch_size, "the data")) {
    wanted_.is_training = false;
    wanted_.conventions = loader_.samples().conventions;
    if (options.validation_share) validation_ = loader_.split_off(*options.validation_share);
    if (options.validation) {
      validation_ = open_loader(state, read_like(*options.validation, data), wanted_,
                                options.batch_size, "the validation data");
    }
    // Validation data that does not fit should not take an epoch to show.
    if (validation_ && validation_->batch_count())
      evaluated(state, validation_->some(options.batch_size), nullptr);
    if (const std::string& summary = loader_.samples().summary;
        options_.progress && !summary.empty())
      fmt::print(stderr, "{}\n", printable(fmt::format("{}: {}", loader_.name(), summary)));
    if (!options.report.empty() && state.is_leader()) report_.emplace(state, options_, loader_);
    // Only Batches differ in number, and a replica whose own have run out goes on with empty ones.
    std::optional<int64_t> batches =
        loader_.batch_count() ? loader_.batch_count() : options.batches;
    if (const int64_t most = largest(batches.value_or(-1)); most >= 0) batches = most;
    state.model.use([&] { take_place(batches); });
  }
  ~Fit() {
    const std::lock_guard lock(state_.model.mutex);
    state_.is_fitting = false;
  }
  Fit(const Fit&) = delete;
  Fit& operator=(const Fit&) = delete;

  std::vector<Metrics> run() {
    Replicas* const replicas = state_.replicas;
    try {
      together(replicas, "fit", [&] {
        while (epochs_done() < options_.epochs &&
               !(options_.patience && epochs_done() - place_->best_epoch >= *options_.patience))
          run_epoch();
      });
    } catch (const Error&) {
      if (replicas != nullptr && replicas->were_interrupted()) save();
      throw;
    } catch (...) {
      if (replicas == nullptr || replicas->were_interrupted()) save();
      throw;
    }
    if (options_.keep_best) state_.owner.set(place_->best);
    together(replicas, "the report", [&] {
      if (report_) report_->write(place_->history);
    });
    return state_.model.use([&] {
      std::vector<Metrics> history = std::move(place_->history);
      state_.place.reset();
      return history;
    });
  }

 private:
  int64_t epochs_done() const { return std::ssize(place_->history); }
  void save() const {
    if (options_.checkpoint.empty()) return;
    state_.model.use([&] {
      for (const onnx::Weight* weight : state_.trained) {
        if (!has_nan(weight->storage())) continue;
        fail(
            "weight \"{}\" has become NaN, from a gradient that was not finite, so {} is left as "
            "it was",
            weight->name, options_.checkpoint.string());
      }
    });
    together(state_.replicas, "a checkpoint", [&] { trainer_.save(options_.checkpoint); });
  }

  /// It comes before the data is opened, since a checkpoint says how that was read.
  data::Wanted resume() {
    std::error_code ignored;
    if (options_.resume &&
        largest(state_.is_leader() && exists(options_.checkpoint, ignored) ? 1 : 0) > 0)
      trainer_.restore(options_.checkpoint);
    return state_.model.use([&] {
      data::Wanted wanted = state_.wanted_data(true);
      const data::Conventions& known = wanted.conventions;
      wanted.is_training = !state_.resumes || (known.classes.empty() && known.columns.empty());
      return wanted;
    });
  }

  /// Over the replicas.
  int64_t largest(int64_t own) const {
    if (state_.replicas == nullptr) return own;
    for (const std::string& theirs : state_.replicas->gather("fit", std::to_string(own)))
      own = std::max<int64_t>(own, std::stoll(theirs));
    return own;
  }

  void take_place(std::optional<int64_t> batches) {
    if (state_.is_fitting) fail("fit is already running on this trainer");
    if (state_.lr.is_open() && !batches)
      fail("the schedule needs `steps`, since the number of batches is not known");
    const int64_t count = loader_.batch_count().value_or(0),
                  size = count > 0 ? options_.batch_size : 0;
    if (!state_.resumes || !state_.place) {
      place_ = &state_.place.emplace();
      place_->epoch = no_totals(state_);
      state_.lr.origin = state_.steps;
    } else if (place_ = &*state_.place;
               place_->epoch.batches > 0 &&
               (place_->batch_size != size || place_->batch_count != count)) {
      fail("the checkpoint is part way through {} batches of {}, but {} has {} batches of {}",
           place_->batch_count, place_->batch_size, loader_.name(), count, size);
    }
    // What was lowest counts only if it is the same metric, and its weights are there.
    if ((epochs_done() > 0 &&
         place_->history.back().contains("val_loss") != validation_.has_value()) ||
        (options_.keep_best && place_->best.empty() && std::isfinite(place_->lowest))) {
      place_->lowest = INFINITY;
      place_->best_epoch = epochs_done();
      place_->best.clear();
    }
    if (options_.progress && epochs_done() > 0 && epochs_done() >= options_.epochs)
      fmt::print(stderr, "the checkpoint has had {} epochs already, so none is left to train\n",
                 epochs_done());
    place_->batch_size = size;
    place_->batch_count = count;
    if (state_.lr.is_open())
      state_.lr.length =
          std::min(options_.epochs, int64_t{1} << 30) *
          ceil_div(batches.value_or(0), std::min(state_.options.accumulate, kMaxElements));
    state_.resumes = false;
    state_.is_fitting = true;
  }

  Metrics training_metrics() const {
    return state_.model.use([&] {
      Metrics metrics = metrics_of(state_, place_->epoch);
      if (!state_.scaler.is_active()) return metrics;
      metrics["loss_scale"] = state_.scaler.scale();
      metrics["skipped_steps"] = static_cast<double>(state_.scaler.skipped);
      return metrics;
    });
  }

  /// Returns the number of samples.
  int64_t step(const Tensors& batch) {
    Totals& totals = place_->epoch;
    int64_t samples = 0;
    on_next_batch(state_, loader_, totals, [&] {
      const Timing timing(state_.programs, report_ && report_->wants_times());
      const double lr = state_.lr.after(state_.steps), scale = state_.scaler.scale();
      const std::vector<Tensor>& results = state_.run(State::Task::Step, batch, {});
      const double loss = results[State::LossValue].item();
      if (std::isfinite(loss)) add_results(results, totals);
      totals.had_no_loss = totals.had_no_loss || !std::isfinite(loss);
      ++totals.batches;
      if (!std::exchange(has_stepped_, true)) remember(state_.model.proto, wanted_.conventions);
      if (report_) report_->add_step(loss, lr, scale);
      samples = state_.samples_fed();
    });
    return samples;
  }

  void train(Progress& progress) {
    Totals& totals = place_->epoch;
    const uint64_t shuffle_key = random_bits(~state_.options.seed, state_.epochs);
    const Tensors nothing;
    const NextBatch next = loader_.start(shuffle_key, totals.batches);
    for (std::optional<Tensors> batch = next(); largest(batch ? 1 : 0) > 0;
         batch = batch ? next() : batch) {
      if (options_.between_steps) options_.between_steps();
      const int64_t before = trainer_.steps();
      const int64_t samples = step(batch ? *batch : nothing);
      progress.update(totals.batches, samples, training_metrics());
      if (const int64_t steps = trainer_.steps();
          options_.checkpoint_every && steps != before && steps % *options_.checkpoint_every == 0)
        save();
    }
    require_batches(loader_, totals);
    state_.model.use([&] { state_.apply_pending(); });
  }

  void run_epoch() {
    const int64_t epoch = epochs_done() + 1;
    Progress progress(options_.progress, fmt::format("epoch {}/{}", epoch, options_.epochs),
                      loader_.batch_count());
    train(progress);
    Metrics metrics = training_metrics();
    Confusion confusion;
    const bool reports = !options_.report.empty();
    if (validation_) {
      metrics.merge(metrics_of(
          state_,
          evaluated(state_, *validation_, options_.between_steps, reports ? &confusion : nullptr),
          "val_"));
    } else if (reports && loader_.batch_count() && state_.objective.judged_output() != nullptr) {
      evaluated(state_, loader_.some(Report::kSamples), options_.between_steps, &confusion);
    }
    progress.finish(metrics);
    metrics["epoch"] = static_cast<double>(epoch);
    state_.model.use([&] { record(metrics); });
    save();
    if (report_) {
      report_->add_epoch(place_->history, std::move(confusion),
                         !options_.keep_best || place_->best_epoch == epoch);
    }
    if (options_.on_epoch) options_.on_epoch(metrics);
  }

  void record(const Metrics& metrics) {
    place_->history.push_back(metrics);
    place_->epoch = no_totals(state_);
    ++state_.epochs;
    const double watched = metrics.at(validation_ ? "val_loss" : "loss");
    if (!(watched < place_->lowest)) return;
    place_->lowest = watched;
    place_->best_epoch = epochs_done();
    place_->best.clear();
    for (const onnx::Weight& weight : state_.model.weights.all()) {
      if (options_.keep_best &&
          (weight.kind == onnx::Weight::Statistic || contains(state_.trained, &weight)))
        place_->best[weight.name] = weight.storage().clone();
    }
  }

  Trainer& trainer_;
  State& state_;
  const FitOptions options_;
  data::Wanted wanted_;
  data::Loader loader_;
  std::optional<data::Loader> validation_;
  std::optional<Report> report_;
  FitPlace* place_ = nullptr;  // The state's.
  bool has_stepped_ = false;
};

}  // namespace

std::vector<Metrics> Trainer::fit(const Data& data, const FitOptions& options) {
  std::optional<Fit> fit;
  together(state_->replicas, "starting fit", [&] { fit.emplace(*this, *state_, data, options); });
  return fit->run();
}

}  // namespace onnxgrad
