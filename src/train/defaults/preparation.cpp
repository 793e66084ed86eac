// Makes the automatic choices of `fit` in a fixed order, since each can change what the next sees:
// head, LoRA, the encoding of columns, batch size, pixel scale, the check of class order, and
// standardisation.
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
      data::Wanted own = state_.wanted_data(true);
      const data::Preprocessing& known = own.preprocessing;
      own.is_training = !state_.resumes || (known.classes.empty() && known.columns.empty());
      own.can_fit_first_layer = own.can_fit_first_layer && is_new_;
      return own;
    });
    if (options_.validation_share)
      wanted.split = {*options_.validation_share, options_.validates_on_end};
    RunData run{open_loader(state_, data, wanted, "the data"), {}, {}, 1};
    data::Loader& training = run.training;
    if (wanted.split) run.validation = training.split_off(*wanted.split);
    const onnx::ColumnEncodings encodings = training.samples().kind == data::Samples::OfTable &&
                                                    training.samples().preprocessing.window.empty()
                                                ? training.samples().preprocessing.encodings
                                                : onnx::ColumnEncodings();
    const int64_t width = state_.model.use([&] { return encode_columns(state_, encodings); });
    const UsingLabels labels(state_, training);
    training.set_batch_size(batch_size(training));
    const bool has_tried = is_new_ && try_pixel_scales(state_, training);
    const data::Preprocessing& preprocessing = training.samples().preprocessing;
    if (run.validation && run.validation->samples().rescaled)
      run.validation->rescale(preprocessing.mean, preprocessing.std);
    if (!training.samples().summary.empty())
      say(fmt::format(
          "{}: {}{}", training.name(), training.samples().heading + training.samples().summary,
          has_tried ? ". That scale did best in a trial: --mean and --std give another" : ""));
    if (run.validation && training.samples().time_order != 0)
      say("the rows are in order of time, so the latest are held out");
    if (width > 0)
      say(
          fmt::format("encoding the columns within the model, whose first layer is fitted to the "
                      "{} numbers that gives",
                      width));
    if (is_order_guessed(state_, training, wanted)) check_order(training);
    // Arrays with an optimizer that the caller chose are not standardised, so that they train
    // exactly as they would in PyTorch.
    const bool is_text = training.samples().kind == data::Samples::OfText;
    if ((is_new_ || (is_text && state_.heads != heads)) && options_.standardize &&
        training.batch_count() &&
        (state_.recipe || !training.samples().task.empty() ||
         training.samples().kind == data::Samples::OfTable)) {
      if (const std::string what = standardize(state_, training, wanted); !what.empty())
        say(fmt::format(
            "standardising {} within the model, which still takes and gives raw numbers", what));
    }
    if (const Task* task = task_named(training.samples().task);
        task != nullptr && task->open_images != nullptr && state_.recipe)
      steady_dense_task(training, wanted);
    if (training.samples().kind == data::Samples::OfTable && state_.recipe) suit_table(run);
    run.epochs = options_.epochs.value_or(run.epochs);
    wanted.is_training = false;
    wanted.is_for_validation = true;
    wanted.split.reset();
    wanted.inputs = state_.inputs.declared;
    wanted.preprocessing = preprocessing;
    if (options_.validation)
      run.validation =
          open_loader(state_, read_like(*options_.validation, data), wanted, "the validation data");
    if (!run.validation && training.samples().has_validation_part) {
      run.validation = open_loader(state_, data, wanted, "the validation data");
      say(fmt::format("validating on the {} samples of its own part for that",
                      run.validation->size()));
    }
    if (run.validation) run.validation->set_batch_size(training.batch_size());
    if (training.samples().task == "embedding" &&
        std::min(training.batch_size(), run.validation ? run.validation->size() : 2) == 1)
      fail(
          "pairs are judged against each other, so a batch and the validation data need at least "
          "2");
    // Evaluate one batch here, so that unfit validation data fails before an epoch is spent.
    if (run.validation && run.validation->batch_count())
      evaluated(state_, run.validation->some(training.batch_size()), nullptr);
    state_.inputs.independence = independence(training);
    run.choices = choices_;
    return run;
  }

 private:
  void say(const std::string& line) {
    choices_.push_back(line);
    if (options_.progress) tell(state_, line);
  }

  void fit_head(const Data& data) {
    if (!may_get_head(state_.options.loss)) return;
    // Keep a head that the caller has just replaced, or fitted to this data.
    const std::optional<Dataset> dataset = data::dataset_of(data);
    const bool is_fitted = state_.model.use([&] {
      const auto [path, note] = std::exchange(state_.model.fitted_to, {});
      const bool is_same = dataset && dataset->path == path;
      if (is_same && !note.empty()) say(note);
      return state_.steps == 0 && (state_.model.new_head || is_same);
    });
    if (is_fitted) return;
    const std::optional<HeadPlan> plan =
        plan_head(state_.model, data, state_.objective.keys()[0], state_.options.seed);
    if (!plan) return;
    state_.model.use([&] {
      state_.check_current();
      replace_head(state_, plan->head);
      state_.forget_optimizer();
      remember(state_.model.proto, {.classes = plan->classes});
    });
    say(plan->note());
  }

  /// With a loss for each pixel or anchor, one bad batch can give a gradient that silences a
  /// model's deep layers for good, above all where its norms are folded away.
  void steady_dense_task(const data::Loader& training, const data::Wanted& wanted) {
    if (is_new_ && options_.standardize && training.samples().images &&
        standardize_pixels(state_, training, data::image_input_of(wanted.inputs)->name))
      say("standardising the pixels within the model, which still takes them as above");
    state_.model.use([&] {
      if (state_.options.clip_norm) return;
      state_.options.clip_norm = 1;
      ++state_.model.edits;
      say("gradients are clipped to a norm of 1 (--clip-norm gives another)");
    });
  }

  /// A table's rows are cheap, so it gets many epochs. Weight decay then keeps an untrained model
  /// from learning a few rows by heart. As a prior does, it counts for less the more rows there
  /// are.
  void suit_table(RunData& run) {
    constexpr int64_t kMostEpochs = 30, kMostUpdates = 30000;
    constexpr double kRowsForFullDecay = 300;
    run.epochs =
        std::clamp<int64_t>(kMostUpdates / run.training.batch_count().value_or(1), 1, kMostEpochs);
    const double decay =
        std::min(kRowsForFullDecay / static_cast<double>(run.training.size()), 1.0);
    state_.model.use([&] {
      if (!is_new_ || !state_.options.choose_weight_decay || age_of(state_.model) != Age::Fresh ||
          decay <= state_.options.optimizer->options.number("weight_decay"))
        return;
      state_.recipe->weight_decay = decay;
      say(fmt::format("weight decay of {:.2g}, for so few rows (--weight-decay gives another)",
                      decay));
    });
  }

  /// A language model has been found to be causal. An encoder that convolves, or pools without the
  /// mask, does see its padding. So it is tried on texts whose second half is masked: the loss must
  /// change with the first half, and not with that one.
  Independence independence(const data::Loader& training) const {
    if (training.samples().kind != data::Samples::OfText) return Independence::Unknown;
    if (training.samples().task == kLanguageModel.name) return Independence::OfLaterTokens;
    const Tensors batch = training.sample(2);
    if (!batch.contains("attention_mask") || batch.contains("decoder_input_ids"))
      return Independence::Unknown;
    const auto loss_with = [&](bool changes_masked, int64_t id) {
      const Tensor& ids = batch.at("input_ids");
      for (int64_t at = 0, length = ids.shape()[1]; at < ids.size(); ++at) {
        const bool is_masked = 2 * (at % length) >= length;
        if (is_masked) batch.at("attention_mask").data<int64_t>()[at] = 0;
        if (is_masked == changes_masked) ids.data<int64_t>()[at] = id;
      }
      return state_.run(Purpose::Evaluate, batch, {})[result::kLoss].item();
    };
    return state_.model.use([&] {
      if (std::ranges::count(state_.model.proto.graph.nodes, "Conv", &onnx::NodeProto::op_type) !=
          0)
        return Independence::Unknown;
      const double loss = loss_with(true, 1);
      return loss_with(true, 2) == loss && loss_with(false, 2) != loss ? Independence::OfPadding
                                                                       : Independence::Unknown;
    });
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
    Findings findings;
    const double loss =
        metrics_of(state_, evaluated(state_, training.some(256), nullptr, &findings)).at("loss");
    const auto classes = static_cast<double>(training.samples().preprocessing.classes.size());
    if (loss > 2 * std::log(classes) ||
        state_.model.use([&] { return age_of(state_.model) == Age::Learned; }))
      check_class_order(training, findings.confusion);
  }

  Trainer::State& state_;
  const FitOptions& options_;
  bool is_new_;
  std::vector<std::string> choices_;
};

}  // namespace

RunData prepare_run(Trainer::State& state, const Data& data, const FitOptions& options) {
  return Preparation(state, options).run(data);
}

}  // namespace onnxgrad
