// train, eval and run.
#include "commands.hpp"
#include "core/fail.hpp"
#include "core/files.hpp"
#include "core/text.hpp"
#include "json.hpp"

namespace onnxgrad::cli {
namespace {

/// Says which loss was chosen, once the first batch has settled it.
std::function<void()> loss_reporter(const Arguments& arguments, const Trainer& trainer) {
  return [&, said = !std::holds_alternative<AutomaticLoss>(trainer.loss()) || arguments.quiet ||
                    trainer.rank() > 0]() mutable {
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

void check_paths_differ(const Arguments& arguments) {
  const auto is_same = [](const std::string& a, const std::string& b) {
    std::error_code ignored;
    return !a.empty() && !b.empty() &&
           (std::filesystem::equivalent(a, b, ignored) ||
            std::filesystem::absolute(a, ignored).lexically_normal() ==
                std::filesystem::absolute(b, ignored).lexically_normal());
  };
  const std::string data = arguments.dataset.path;
  for (const std::string& input : {data, arguments.validation}) {
    if (is_same(input, arguments.output))
      fail("{}: the output would replace the data", arguments.output);
  }
  std::vector<std::string> others{data, arguments.validation, arguments.model, arguments.output};
  for (const auto& [what, path] : {std::pair("checkpoint", arguments.fit.checkpoint.string()),
                                   {"report", arguments.fit.report.string()}}) {
    for (const std::string& other : others) {
      if (is_same(other, path)) fail("{}: the {} needs a file of its own", path, what);
    }
    others.push_back(path);
  }
}

/// A path that cannot be written should not take a whole run to show.
void check_writable(const std::string& path) { const AtomicFile trial(path); }

void announce(const Trainer& trainer, const FitOptions& options, int64_t new_classes) {
  if (new_classes > 0)
    fmt::print(stderr, "the model has a new last layer, for the data's {} classes\n", new_classes);
  fmt::print(stderr, "training {} tensors on {}{} threads ({})\n", trainer.trainable().size(),
             trainer.replicas() > 1 ? fmt::format("{} replicas of ", trainer.replicas()) : "",
             get_threads(), instruction_set());
  if (std::error_code ignored; options.resume) {
    fmt::print(stderr,
               std::filesystem::exists(options.checkpoint, ignored)
                   ? fmt::runtime("resuming from {}\n")
                   : fmt::runtime("there is no {} yet: starting from the beginning\n"),
               options.checkpoint.string());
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
  // `run` keeps to the file, and so to any batch size that it fixes.
  const auto& shape = model.inputs().empty() ? std::nullopt : model.inputs()[0].shape;
  const auto* fixed = shape && !shape->empty() ? std::get_if<int64_t>(shape->data()) : nullptr;
  std::map<std::string, std::vector<Tensor>> parts;
  for (const NextBatch next =
           model.read(arguments.dataset, fixed != nullptr ? *fixed : arguments.fit.batch_size);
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

Model load_for_training(const Arguments& arguments, const Loss& loss, int64_t* new_classes) {
  Model model = load(arguments.model, arguments.load);
  for (const auto& [kept, copy] : arguments.ties) model.tie(kept, copy);
  const uint64_t seed = arguments.trainer.seed;
  if (arguments.classes) {
    model.replace_head(*arguments.classes, seed);
  } else if (arguments.loss_output.empty() && (std::holds_alternative<AutomaticLoss>(loss) ||
                                               std::holds_alternative<CrossEntropy>(loss))) {
    const int64_t classes = model.fit_head(arguments.dataset, seed);
    if (new_classes != nullptr) *new_classes = classes;
  }
  return model;
}

void train(const Arguments& arguments) {
  TrainerOptions chosen = usable(settings::trainer_options, arguments);
  // The same line also works in one process.
  chosen.shard_optimizer = chosen.shard_optimizer && chosen.distributed;
  FitOptions options = usable(settings::fit_options, arguments);
  check_paths_differ(arguments);
  int64_t classes = 0;
  Trainer trainer(load_for_training(arguments, chosen.loss, &classes), chosen);
  const bool leads = trainer.rank() == 0;
  if (leads) check_writable(arguments.output);
  if (leads && !arguments.quiet) announce(trainer, options, classes);
  const std::function<void()> report = loss_reporter(arguments, trainer);
  options.between_steps = std::ref(report);
  options.on_epoch = [&](const Metrics& /*metrics*/) { report(); };
  std::vector<Metrics> history;
  try {
    history = trainer.fit(arguments.dataset, options);
  } catch (Interrupted& stop) {
    if (!leads) throw Reported{true};
    stop.checkpoint = options.checkpoint;
    throw;
  } catch (const Error&) {
    if (!leads) throw Reported{false};
    throw;
  }
  if (!leads) return;
  trainer.export_model(arguments.output);
  const auto watched = [&](const Metrics& metrics) {
    return metrics.at(metrics.contains("val_loss") ? "val_loss" : "loss");
  };
  print_metrics(arguments,
                options.keep_best ? std::ranges::min(history, {}, watched) : history.back());
  if (!arguments.quiet) fmt::print(stderr, "wrote {}\n", arguments.output);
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
  check_paths_differ(arguments);
  check_writable(arguments.output);
  Model model = load(arguments.model, arguments.load);
  const Tensors outputs = holds_arrays(arguments.dataset.path) ? run_on_arrays(arguments, model)
                                                               : run_in_batches(arguments, model);
  arguments.fit.between_steps();
  write_npz(arguments.output, outputs);
  for (const auto& [name, tensor] : outputs)
    fmt::print("{}: {} {}\n", printable(name), tensor.dtype(), tensor.shape());
}

}  // namespace onnxgrad::cli
