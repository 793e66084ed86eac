// train, eval and run.
#include "commands.hpp"
#include "core/fail.hpp"
#include "core/files.hpp"
#include "json.hpp"

namespace onnxgrad::cli {
namespace {

Loss chosen_loss(const Arguments& arguments) {
  constexpr std::string_view kOutput = "output:";
  if (arguments.loss.starts_with(kOutput)) return Output{arguments.loss.substr(kOutput.size())};
  Loss loss = loss_named(arguments.loss);
  const CrossEntropy& given = arguments.cross_entropy;
  if (given.ignore_index != CrossEntropy().ignore_index || given.label_smoothing != 0 ||
      !given.weight.empty() || given.axis || given.shift != 0) {
    if (arguments.loss != "auto" && arguments.loss != "cross_entropy") {
      fail("an option of cross_entropy is given, but the loss is {}", arguments.loss);
    }
    loss = given;
  }
  std::visit(
      [&](auto& options) {
        if constexpr (requires { options.labels; }) {
          options.output = arguments.loss_output;
          options.labels = arguments.labels;
        }
      },
      loss);
  return loss;
}

Optimizer chosen_optimizer(const Arguments& arguments) {
  Optimizer optimizer = optimizer_named(arguments.optimizer);
  std::visit(
      [&](auto& options) {
        options.lr = arguments.lr.value_or(options.lr);
        options.weight_decay = arguments.weight_decay.value_or(options.weight_decay);
        if constexpr (requires { options.momentum; }) {
          options.momentum = arguments.momentum.value_or(options.momentum);
        } else if (arguments.momentum) {
          fail("--momentum is not an option of {}", arguments.optimizer);
        }
      },
      optimizer);
  validate(optimizer);
  return optimizer;
}

LossScale chosen_scale(const Arguments& arguments) {
  const std::string& text = arguments.loss_scale;
  const std::vector<std::string>& track = arguments.scale_track;
  const bool has_options = arguments.scale_initial || arguments.scale_edge ||
                           arguments.scale_threshold || arguments.scale_period || !track.empty();
  if (text.empty() && !has_options) return {};
  if (!text.empty() && text != "auto") {
    if (has_options)
      fail("an option of the automatic scale is given, but --loss-scale is {}", text);
    char* end = nullptr;
    const double fixed = std::strtod(text.c_str(), &end);
    if (*end != '\0') fail("--loss-scale must be a number or auto, but is {}", text);
    return fixed;
  }
  AutoLossScale options;
  options.initial = arguments.scale_initial.value_or(options.initial);
  options.edge = arguments.scale_edge.value_or(options.edge);
  options.threshold = arguments.scale_threshold.value_or(options.threshold);
  options.period = arguments.scale_period.value_or(options.period);
  if (track.size() == 1 && (track[0] == "all" || track[0] == "conv_matmul")) {
    options.track = track[0];
  } else if (!track.empty()) {
    options.track = track;
  }
  return options;
}

/// Says which loss was chosen, once the first batch has settled it.
std::function<void()> loss_reporter(const Arguments& arguments, const Trainer& trainer) {
  return [&, said = arguments.loss != "auto" || arguments.quiet]() mutable {
    arguments.fit.between_steps();
    if (said || std::holds_alternative<AutomaticLoss>(trainer.loss())) return;
    fmt::print(stderr, "loss: {} (choose another with --loss)\n", name_of(trainer.loss()));
    said = true;
  };
}

void print_metrics(const Arguments& arguments, const Metrics& metrics) {
  if (arguments.json) return print(Json(metrics));
  for (const auto& [name, value] : metrics)
    fmt::print("{}: {:.{}g}\n", name, value, name == "loss_scale" ? 13 : 6);
}

/// A path that cannot be written should not take a whole run to show.
void check_writable(const Arguments& arguments) {
  for (const std::string& input : {arguments.data, arguments.validation}) {
    std::error_code ignored;
    if (std::filesystem::equivalent(input, arguments.output, ignored)) {
      fail("{}: the output would replace the data", arguments.output);
    }
  }
  const AtomicFile trial(arguments.output);
}

}  // namespace

Model load_for_training(const Arguments& arguments) {
  Model model = load(arguments.model, arguments.load);
  for (const auto& [kept, copy] : arguments.ties) model.tie(kept, copy);
  return model;
}

TrainerOptions trainer_options(const Arguments& arguments) try {
  TrainerOptions options = arguments.trainer;
  options.loss = chosen_loss(arguments);
  options.optimizer = chosen_optimizer(arguments);
  options.precision = precision_named(arguments.precision);
  options.loss_scale = chosen_scale(arguments);
  validate(options.loss_scale);
  return options;
} catch (const Error& error) {
  throw UsageError(error.what());
}

void train(const Arguments& arguments) {
  const TrainerOptions settings = trainer_options(arguments);
  check_writable(arguments);
  Trainer trainer(load_for_training(arguments), settings);
  if (!arguments.quiet) {
    fmt::print(stderr, "training {} tensors on {} threads ({})\n", trainer.trainable().size(),
               get_threads(), instruction_set());
  }
  FitOptions options = arguments.fit;
  options.progress = !arguments.quiet;
  if (!arguments.validation.empty())
    options.validation = std::filesystem::path(arguments.validation);
  options.between_steps = loss_reporter(arguments, trainer);
  options.on_epoch = [&](const Metrics& /*metrics*/) { options.between_steps(); };
  const std::vector<Metrics> history = trainer.fit(std::filesystem::path(arguments.data), options);
  trainer.export_model(arguments.output);
  const auto watched = [&](const Metrics& metrics) {
    return metrics.at(options.validation ? "val_loss" : "loss");
  };
  print_metrics(arguments,
                options.keep_best ? std::ranges::min(history, {}, watched) : history.back());
  if (!arguments.quiet) fmt::print(stderr, "wrote {}\n", arguments.output);
}

void evaluate(const Arguments& arguments) {
  const TrainerOptions settings = trainer_options(arguments);
  Trainer trainer(load_for_training(arguments), settings);
  const std::function<void()> report = loss_reporter(arguments, trainer);
  const Metrics metrics = trainer.evaluate(std::filesystem::path(arguments.data),
                                           arguments.fit.batch_size, std::ref(report));
  report();
  print_metrics(arguments, metrics);
}

void run(const Arguments& arguments) {
  check_writable(arguments);
  Model model = load(arguments.model, arguments.load);
  std::vector<std::string> names;
  for (const ValueInfo& input : model.inputs()) names.push_back(input.name);
  Tensors inputs = read_npz(arguments.data, names);
  // Other arrays do no harm, and if an input is missing, its error should list them.
  if (std::ranges::all_of(names, [&](const std::string& name) { return inputs.contains(name); })) {
    std::erase_if(inputs,
                  [&](const auto& entry) { return std::ranges::count(names, entry.first) == 0; });
  }
  const Tensors outputs =
      within(arguments.data, [&] { return model.run(inputs, arguments.tensors); });
  arguments.fit.between_steps();
  write_npz(arguments.output, outputs);
  for (const auto& [name, tensor] : outputs)
    fmt::print("{}: {} {}\n", name, tensor.dtype(), tensor.shape());
}

}  // namespace onnxgrad::cli
