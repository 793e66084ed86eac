// The commands `train`, `eval` and `run`.
#include "commands.hpp"
#include "core/batch_axis.hpp"
#include "core/fail.hpp"
#include "core/interrupt.hpp"
#include "core/platform/files.hpp"
#include "core/platform/process.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "json.hpp"

namespace onnxgrad::cli {
namespace {

template <class... Values>
void say(fmt::format_string<Values...> format, Values&&... values) {
  print_to_stderr(fmt::format(format, std::forward<Values>(values)...));
}

/// Says which loss was chosen, once the first batch has settled it.
std::function<void()> loss_reporter(const Arguments& arguments, const Trainer& trainer) {
  return
      [&, said = trainer.loss().name != "auto" || arguments.quiet || trainer.rank() > 0]() mutable {
        arguments.fit.between_steps();
        if (said || trainer.loss().name == "auto") return;
        say("loss: {} (choose another with --loss)\n", name_of(trainer.loss()));
        said = true;
      };
}

void print_metrics(const Arguments& arguments, const Metrics& metrics) {
  if (arguments.json) return print(Json(metrics));
  for (const auto& [name, value] : metrics)
    fmt::print("{}: {:.{}g}\n", name, value, name == "loss_scale" ? 13 : 6);
}

void keep_off_data(const Arguments& arguments, const std::string& output) {
  for (const std::string& input : {arguments.dataset.path.string(), arguments.validation}) {
    if (is_same_file(input, output)) fail("{}: the output would replace the data", output);
  }
}

/// The bytes of an .npz file must not pass for another kind of file, nor replace one.
void check_npz_path(const std::filesystem::path& path) {
  const std::string extension = lowercase(path.extension().string());
  std::error_code ignored;
  if (!is_directory(path, ignored) &&
      (!holds_arrays(path) ||
       contains(std::array{".onnx", ".safetensors", ".json", ".jsonl", ".npy", ".xlsx"},
                extension)))
    fail("{}: run writes an .npz file, so that name would mislead", path.string());
  if (extension != ".npz" && is_regular_file(path, ignored) && file_size(path, ignored) > 0 &&
      !MappedFile(path).bytes().starts_with("PK"))
    fail("{}: the output would replace a file of another kind", path.string());
  const AtomicFile trial(path);  // An unwritable path fails before the run.
}

/// Beside the output, whether that is a file or a folder.
std::filesystem::path rescue_path(std::filesystem::path output) {
  if (!output.has_filename()) output = output.parent_path();
  if (output.filename() == "." || output.filename() == "..") output /= "model";
  if (output.extension() == ".onnx") output.replace_extension();
  return output += ".checkpoint.safetensors";
}

void announce(const FitOptions& options) {
  const std::filesystem::path& path =
      options.checkpoint.empty() ? options.rescue : options.checkpoint;
  if (std::error_code ignored; options.resume) {
    exists(path, ignored) ? say("resuming from {}\n", path.string())
                          : say("there is no {} yet: starting from the beginning\n", path.string());
  }
}

Tensors run_on_arrays(const Arguments& arguments, Model& model) {
  std::vector<std::string> names;
  for (const ValueInfo& input : model.inputs()) names.push_back(input.name);
  Tensors inputs = read_arrays(arguments.dataset.path, names);
  // Other arrays do no harm, and if an input is missing, its error should list them.
  if (std::ranges::all_of(names, [&](const std::string& name) { return inputs.contains(name); })) {
    std::erase_if(inputs,
                  [&](const auto& entry) { return std::ranges::count(names, entry.first) == 0; });
  }
  return within(arguments.dataset.path.string(),
                [&] { return model.run(inputs, arguments.tensors); });
}

Tensor stacked(const std::string& name, const std::vector<Tensor>& parts) {
  Shape shape = parts[0].shape();
  for (const Tensor& part : parts) {
    if (shape.empty() ||
        !std::equal(shape.begin() + 1, shape.end(), part.shape().begin() + 1, part.shape().end()))
      fail("\"{}\" has no row for each sample, so its batches cannot be joined", name);
    shape[0] += &part == parts.data() ? 0 : part.shape()[0];
  }
  Tensor whole(parts[0].dtype(), shape);
  int64_t done = 0;
  for (const Tensor& part : parts) {
    whole.view(part.shape(), whole.strides(), done).copy_from(part);
    done += part.size();
  }
  return whole;
}

Tensors run_in_batches(const Arguments& arguments, Model& model) {
  // `run` follows the file exactly, and so uses any batch size that the file fixes.
  std::map<std::string, std::vector<Tensor>> parts;
  for (const NextBatch next =
           model.read(arguments.dataset, fixed_batch_size(model.inputs()).value_or(64));
       const std::optional<Tensors> batch = next();) {
    arguments.fit.between_steps();
    for (const auto& [name, part] : model.run(*batch, arguments.tensors))
      parts[name].push_back(part);
  }
  Tensors outputs;
  for (const auto& [name, each] : parts)
    outputs[name] = each.size() == 1 ? each[0] : stacked(name, each);
  return outputs;
}

}  // namespace

std::string rescued;

void keep_off_inputs(const Arguments& arguments, const Model& model, const std::string& output) {
  keep_off_data(arguments, output);
  for (const std::filesystem::path& file : model.files()) {
    if (is_same_file(file, output)) fail("{}: the output would replace the model", output);
  }
}

Model load_for_training(const Arguments& arguments, const Loss& loss) {
  Model model = load(arguments.model, arguments.load);
  for (const auto& [kept, copy] : arguments.ties) model.tie(kept, copy);
  const uint64_t seed = arguments.trainer.seed;
  // A checkpoint brings its own head, so a resumed run can leave that to `fit`. But patterns may
  // name the head's weights, and are matched before the checkpoint is read.
  const TrainerOptions& chosen = arguments.trainer;
  const bool is_left_to_fit = arguments.fit.resume && chosen.trainable.empty() &&
                              chosen.frozen.empty() && !arguments.lora_options.has("targets") &&
                              arguments.groups.empty();
  if (arguments.classes) {
    model.replace_head(*arguments.classes, seed);
  } else if (!is_left_to_fit && may_get_head(loss) && loss.options.text("labels") == "labels") {
    model.fit_head(arguments.dataset, seed);
  }
  return model;
}

void train(const Arguments& arguments) {
  TrainerOptions chosen = usable(settings::trainer_options, arguments);
  // Sharding is dropped outside mpirun, so that the same command line works in one process.
  chosen.shard_optimizer = chosen.shard_optimizer && chosen.distributed;
  chosen.shard_weights = chosen.shard_weights && chosen.distributed;
  Arguments with_rescue = arguments;
  with_rescue.fit.rescue = rescue_path(arguments.output);
  FitOptions options = usable(settings::fit_options, with_rescue);
  if (options.epochs == 0) throw UsageError("--epochs must be at least 1, but is 0");
  if (std::error_code ignored;
      options.resume && options.checkpoint.empty() && !exists(options.rescue, ignored))
    throw UsageError(fmt::format("--resume needs --checkpoint, since no run has left {}",
                                 printable(options.rescue.string())));
  keep_off_data(arguments, arguments.output);
  for (const auto& [what, path] :
       {std::pair("checkpoint", options.checkpoint), {"report", options.report}}) {
    if (is_same_file(path, arguments.output) || is_same_file(path, arguments.model))
      fail("{}: the {} needs a file of its own", path.string(), what);
  }
  Trainer trainer(load_for_training(arguments, chosen.loss), chosen);
  const bool leads = trainer.rank() == 0;
  trainer.check_export(arguments.output);
  // A folder may be written inside others that are not there yet, but the rescue file needs them.
  if (std::error_code ignored; leads) create_directories(options.rescue.parent_path(), ignored);
  if (leads && !arguments.quiet) announce(options);
  const std::function<void()> report = loss_reporter(arguments, trainer);
  options.between_steps = [&, said = !leads || arguments.quiet]() mutable {
    report();
    if (std::exchange(said, true)) return;
    const std::string& device = arguments.load.device;
    say("training {} numbers in {} tensors on {}{}\n", trainer.trainable_size(),
        trainer.trainable().size(),
        trainer.replicas() > 1 ? fmt::format("{} replicas of ", trainer.replicas()) : "",
        device == "cpu" ? fmt::format("{} threads ({})", get_threads(), instruction_set())
                        : device);
  };
  options.on_epoch = [&](const Metrics& /*metrics*/) { report(); };
  options.on_rescue = [](const std::filesystem::path& path) { rescued = printable(path.string()); };
  options.on_end = [&] {
    const InterruptScope uninterrupted([] {});  // The work is done, and is best kept as the model.
    trainer.export_model(arguments.output);
  };
  std::vector<Metrics> history;
  try {
    history = trainer.fit(arguments.dataset, options);
  } catch (const Interrupted&) {
    if (!leads) throw Reported{true};
    throw;
  } catch (const Error&) {
    if (!leads) throw Reported{false};
    throw;
  }
  if (!leads) return;
  const auto watched = [&](const Metrics& metrics) {
    return metrics.at(metrics.contains("val_loss") ? "val_loss" : "loss");
  };
  print_metrics(arguments, options.keep_best || options.patience
                               ? std::ranges::min(history, {}, watched)
                               : history.back());
  if (!arguments.quiet) say("wrote {}\n", arguments.output);
}

void evaluate(const Arguments& arguments) {
  const TrainerOptions chosen = usable(settings::trainer_options, arguments);
  Trainer trainer(load(arguments.model, arguments.load), chosen);
  const std::function<void()> report = loss_reporter(arguments, trainer);
  const Metrics metrics =
      trainer.evaluate(arguments.dataset, arguments.fit.batch_size, std::ref(report));
  report();
  print_metrics(arguments, metrics);
}

void run(const Arguments& arguments) {
  Model model = load(arguments.model, arguments.load);
  keep_off_inputs(arguments, model, arguments.output);
  check_npz_path(arguments.output);
  const Tensors outputs = holds_arrays(arguments.dataset.path) ? run_on_arrays(arguments, model)
                                                               : run_in_batches(arguments, model);
  arguments.fit.between_steps();
  write_npz(arguments.output, outputs);
  for (const auto& [name, tensor] : outputs)
    fmt::print("{}: {} {}\n", printable(name), tensor.dtype(), tensor.shape());
}

}  // namespace onnxgrad::cli
