// train, eval and run.
#include "commands.hpp"
#include "core/fail.hpp"
#include "core/files.hpp"
#include "json.hpp"

namespace onnxgrad::cli {
namespace {

/// Says which loss was chosen, once the first batch has settled it.
std::function<void()> loss_reporter(const Arguments& arguments, const Trainer& trainer) {
  return [&, said = !std::holds_alternative<AutomaticLoss>(trainer.loss()) ||
                    arguments.quiet]() mutable {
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
  const auto is_same = [](const std::string& a, const std::string& b) {
    std::error_code ignored;
    return !a.empty() && !b.empty() &&
           (std::filesystem::equivalent(a, b, ignored) ||
            std::filesystem::absolute(a, ignored).lexically_normal() ==
                std::filesystem::absolute(b, ignored).lexically_normal());
  };
  for (const std::string& input : {arguments.data, arguments.validation}) {
    if (is_same(input, arguments.output))
      fail("{}: the output would replace the data", arguments.output);
  }
  for (const std::string& other :
       {arguments.data, arguments.validation, arguments.model, arguments.output}) {
    if (is_same(other, arguments.checkpoint))
      fail("{}: the checkpoint needs a file of its own", arguments.checkpoint);
  }
  const AtomicFile trial(arguments.output);
}

}  // namespace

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
  options.checkpoint = arguments.checkpoint;
  if (std::error_code ignored; options.resume && !arguments.quiet) {
    fmt::print(stderr,
               std::filesystem::exists(options.checkpoint, ignored)
                   ? fmt::runtime("resuming from {}\n")
                   : fmt::runtime("there is no {} yet: starting from the beginning\n"),
               arguments.checkpoint);
  }
  if (!arguments.validation.empty())
    options.validation = std::filesystem::path(arguments.validation);
  options.between_steps = loss_reporter(arguments, trainer);
  options.on_epoch = [&](const Metrics& /*metrics*/) { options.between_steps(); };
  std::vector<Metrics> history;
  try {
    history = trainer.fit(std::filesystem::path(arguments.data), options);
  } catch (Interrupted& stop) {
    stop.checkpoint = arguments.checkpoint;
    throw;
  }
  trainer.export_model(arguments.output);
  const auto watched = [&](const Metrics& metrics) {
    return metrics.at(metrics.contains("val_loss") ? "val_loss" : "loss");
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
  Tensors inputs = read_arrays(arguments.data, names);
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
