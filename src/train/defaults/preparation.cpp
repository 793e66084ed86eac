// Makes the automatic choices of `fit` in a fixed order, since each can change what the next sees:
// head, LoRA, batch size, pixel scale, the check of class order, and standardisation.
#include "train/defaults/preparation.hpp"

#include "train/defaults/batch_size.hpp"
#include "train/defaults/class_order.hpp"
#include "train/defaults/heads.hpp"
#include "train/defaults/learned.hpp"
#include "train/defaults/pixels.hpp"
#include "train/defaults/standardize.hpp"
#include "train/fit/epoch_metrics.hpp"
#include "train/preprocessing.hpp"
#include "train/reselection.hpp"

namespace onnxgrad {
namespace {

/// Gives a validation path the training Dataset's options, if both are CSV files or both folders.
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

class Preparation {
 public:
  Preparation(Trainer::State& state, const FitOptions& options)
      : state_(state), options_(options), is_new_(state.steps == 0 && !state.resumes) {}

  RunData run(const Data& data) {
    const uint64_t heads = state_.heads;
    if (!state_.resumes) fit_head(data);
    if (is_new_) consider_lora();
    data::Wanted wanted = state_.model.use([&] {
      state_.check_current();
      data::Wanted own = state_.wanted_data(data, true);
      const data::Preprocessing& known = own.preprocessing;
      own.is_training = !state_.resumes || (known.classes.empty() && known.columns.empty());
      return own;
    });
    RunData run{open_loader(state_, data, wanted, "the data"), {}};
    data::Loader& training = run.training;
    if (options_.validation_share) run.validation = training.split_off(*options_.validation_share);
    const UsingLabels labels(state_, training);
    training.set_batch_size(batch_size(training));
    const bool has_tried = is_new_ && try_pixel_scales(state_, training);
    const data::Preprocessing& preprocessing = training.samples().preprocessing;
    if (has_tried && run.validation) run.validation->rescale(preprocessing.mean, preprocessing.std);
    if (!training.samples().summary.empty())
      say(fmt::format(
          "{}: {}{}", training.name(), training.samples().summary,
          has_tried ? ". That scale did best in a trial: --mean and --std give another" : ""));
    if (is_order_guessed(state_, training, wanted)) check_order(training);
    // Arrays with an optimizer that the caller chose are not standardised, so that they train
    // exactly as they would in PyTorch.
    const bool is_text = training.samples().kind == data::Samples::OfText;
    if ((is_new_ || (is_text && state_.heads != heads)) && options_.standardize &&
        training.batch_count() &&
        (state_.recipe || is_text || training.samples().kind == data::Samples::OfTable)) {
      if (const std::string what = standardize(state_, training, wanted); !what.empty())
        say(fmt::format(
            "standardising {} within the model, which still takes and gives raw numbers", what));
    }
    wanted.is_training = false;
    wanted.preprocessing = preprocessing;
    if (options_.validation)
      run.validation =
          open_loader(state_, read_like(*options_.validation, data), wanted, "the validation data");
    if (run.validation) run.validation->set_batch_size(training.batch_size());
    if (training.samples().task == "embedding" &&
        std::min(training.batch_size(), run.validation ? run.validation->size() : 2) == 1)
      fail(
          "pairs are judged against each other, so a batch and the validation data need at least "
          "2");
    // Evaluate one batch here, so that unfit validation data fails before an epoch is spent.
    if (run.validation && run.validation->batch_count())
      evaluated(state_, run.validation->some(training.batch_size()), nullptr);
    return run;
  }

 private:
  void say(const std::string& line) const {
    if (options_.progress) tell(state_, line);
  }

  void fit_head(const Data& data) {
    const Loss& loss = state_.options.loss;
    if ((loss.name != "auto" && loss.name != "cross_entropy") ||
        !loss.options.text("output").empty())
      return;
    // Keep a head that the caller has just replaced.
    if (state_.model.use([&] { return state_.model.new_head && state_.steps == 0; })) return;
    const std::optional<HeadPlan> plan =
        plan_head(state_.model, data, state_.objective.keys()[0], state_.options.seed);
    if (!plan) return;
    state_.model.use([&] {
      state_.check_current();
      replace_head(state_, plan->head);
      state_.forget_optimizer();
      remember(state_.model.proto, {.classes = plan->classes});
    });
    const int64_t classes = plan->head.classes;
    say(fmt::format("the model has a new last layer, for the data's {}",
                    classes > 1 ? fmt::format("{} classes", classes) : "quantity"));
  }

  void consider_lora() {
    state_.model.use([&] {
      const TrainerOptions& chosen = state_.options;
      const bool is_left_open = !chosen.lora && chosen.trainable.empty() && chosen.frozen.empty();
      if (is_left_open && state_.model.adapters.empty() && is_mostly_quantized(state_.model)) {
        if (!state_.recipe)
          return tell(state_,
                      "the layers' weights are quantized, so almost nothing is trained: --lora "
                      "trains them");
        state_.options.lora.emplace();
        state_.has_own_lora = true;
        reselect(state_);
      }
      if (state_.has_own_lora)
        say("the layers' weights are quantized, so LoRA is trained over them");
    });
  }

  int64_t batch_size(const data::Loader& training) const {
    if (options_.batch_size) return *options_.batch_size;
    if (state_.resumes && state_.place && state_.place->batch_size > 0)
      return state_.place->batch_size;
    return choose_batch_size(state_, training, state_.recipe.has_value());
  }

  /// Checks the class order only on evidence that the model is trained, since with random weights a
  /// chance match would refuse a sound run. A high loss is such evidence: a model that has learned
  /// another order is confidently wrong.
  void check_order(const data::Loader& training) const {
    Confusion confusion;
    const double loss =
        metrics_of(state_, evaluated(state_, training.some(256), nullptr, &confusion)).at("loss");
    const auto classes = static_cast<double>(training.samples().preprocessing.classes.size());
    if (loss > 2 * std::log(classes) ||
        state_.model.use([&] { return age_of(state_.model) == Age::Learned; }))
      check_class_order(training, confusion);
  }

  Trainer::State& state_;
  const FitOptions& options_;
  bool is_new_;
};

}  // namespace

RunData prepare_run(Trainer::State& state, const Data& data, const FitOptions& options) {
  return Preparation(state, options).run(data);
}

}  // namespace onnxgrad
