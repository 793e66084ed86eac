// Flags, and exit statuses.
#include <CLI/CLI.hpp>
#include <csignal>

#include "commands.hpp"

namespace onnxgrad::cli {
namespace {

enum Status : uint8_t { Done = 0, Failed = 1, BadUsage = 2, Stopped = 130 };

volatile std::sig_atomic_t interrupted = 0;

/// The first signal ends the run between steps, so that no temporary file is left. A second kills.
void catch_interrupts(Arguments& arguments) {
  for (const int kind : {SIGINT, SIGTERM}) {
    std::signal(kind, [](int number) {
      interrupted = 1;
      std::signal(number, SIG_DFL);
    });
  }
  std::signal(SIGXFSZ, SIG_IGN);  // A file that grows too large is an error like a full disk.
  arguments.fit.between_steps = [] {
    if (interrupted != 0) throw Interrupted();
  };
}

void add_running(CLI::App& command, Arguments& arguments) {
  command
      .add_option("--data", arguments.data,
                  "An .npz or .safetensors file, keyed by input names and \"labels\"")
      ->required();
  command.add_option("--threads", arguments.threads, "By default, one for each usable core")
      ->check(CLI::Range(1, 1024));
  command.add_option("--device", arguments.load.device, "Where to run")->capture_default_str();
  const auto set_conv = [&arguments](const std::vector<std::string>& settings) {
    for (const std::string& setting : settings) {
      const size_t sign = setting.find('=');
      try {
        arguments.load.conv.set(setting.substr(0, sign),
                                sign == std::string::npos ? "" : setting.substr(sign + 1));
      } catch (const Error& error) {
        throw CLI::ValidationError("--conv", error.what());
      }
    }
  };
  command
      .add_option_function<std::vector<std::string>>(
          "--conv", set_conv, "partials=float|half, or algorithm=auto|direct")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
}

void add_loss(CLI::App& command, Arguments& arguments) {
  CrossEntropy& options = arguments.cross_entropy;
  command
      .add_option("--loss", arguments.losses,
                  "cross_entropy, binary_cross_entropy, mse, l1, huber, contrastive, output:NAME "
                  "for a loss that the graph computes, or "
                  "graph:FILE. By default, it follows from the model and the labels. Repeat it for "
                  "a sum, each as in 0.5*mse,output=boxes,labels=targets")
      ->allow_extra_args(false);
  command.add_option("--loss-output", arguments.loss_output,
                     "The tensor that the loss reads. By default, the first float output");
  command.add_option("--labels", arguments.labels, "The labels' key in the data")
      ->capture_default_str();
  command.add_option("--ignore-index", options.ignore_index, "Cross-entropy: a label to skip")
      ->capture_default_str();
  command.add_option("--label-smoothing", options.label_smoothing, "Cross-entropy: from 0 to 1");
  command
      .add_option("--class-weight", options.weight,
                  "Cross-entropy: one for each class, with commas between")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_option("--axis", options.axis, "Cross-entropy: the axis of the classes");
  command.add_option("--shift", options.shift, "Cross-entropy: 1 predicts the next token");
  command.add_option("--delta", arguments.delta, "Huber: where it turns linear. By default, 1");
  command.add_option("--temperature", arguments.temperature, "Contrastive: by default, 0.05");
  command.add_option("--pooling", arguments.pooling, "Contrastive: mean or cls");
}

void add_selection(CLI::App& command, Arguments& arguments) {
  command.add_option("--trainable", arguments.trainer.trainable,
                     "Train only what these glob patterns match");
  command.add_option("--frozen", arguments.trainer.frozen,
                     "Do not train what these glob patterns match");
  command
      .add_option("--tie", arguments.ties,
                  "Make one weight of two copies, such as those that inspect points out")
      ->type_name("KEPT COPY");
  command
      .add_option("--classes", arguments.classes,
                  "Give the model a new last layer, for this many classes")
      ->check(CLI::Range(1, 1 << 30));
  command.add_flag("--lora", arguments.lora,
                   "Train LoRA adapters. Any of the next three says so too");
  command.add_option("--lora-rank", arguments.lora_rank, "By default, 8")
      ->check(CLI::Range(1, 1 << 16));
  command.add_option("--lora-alpha", arguments.lora_alpha, "By default, 16")
      ->check(CLI::PositiveNumber);
  command.add_option("--lora-targets", arguments.lora_targets,
                     "Glob patterns. By default, every layer");
  command.add_option("--seed", arguments.trainer.seed, "Fixes shuffling and dropout")
      ->capture_default_str();
}

void add_precision(CLI::App& command, Arguments& arguments) {
  command.add_option("--precision", arguments.precision, "fp32, bf16, fp16 or fp8")
      ->capture_default_str();
  command.add_option("--loss-scale", arguments.loss_scale,
                     "A number, or auto. By default, auto for fp16, and else none");
  command.add_option("--loss-scale-initial", arguments.scale_initial,
                     "Automatic scale: where it starts. By default, 1");
  command.add_option("--loss-scale-edge", arguments.scale_edge,
                     "Automatic scale: the share of float16's range from which a gradient is "
                     "large. By default, 0.125");
  command.add_option(
      "--loss-scale-threshold", arguments.scale_threshold,
      "Automatic scale: the share of large gradients above which it halves. By default, 1e-7");
  command.add_option("--loss-scale-period", arguments.scale_period,
                     "Automatic scale: steps from one count to the next. By default, 1");
  command.add_option("--loss-scale-track", arguments.scale_track,
                     "Automatic scale: all, conv_matmul, or tensors by name");
}

void add_step(CLI::App& command, Arguments& arguments) {
  command.add_option("--accumulate", arguments.trainer.accumulate, "Batches for each update")
      ->check(CLI::Range(1, 1 << 30))
      ->capture_default_str();
  command
      .add_option("--clip-norm", arguments.trainer.clip_norm,
                  "The largest norm of all gradients together")
      ->check(CLI::PositiveNumber);
  command
      .add_option("--memory-limit", arguments.memory_limit,
                  "Recompute activations until a step fits, beside weights and optimizer state. "
                  "Such as 200MiB")
      ->type_name("BYTES");
}

void add_optimizer(CLI::App& command, Arguments& arguments) {
  command
      .add_option("--optimizer", arguments.optimizer,
                  "adamw, adam, sgd, rmsprop, adagrad, adadelta, lamb or muon")
      ->capture_default_str();
  command.add_option("--lr", arguments.lr,
                     "The learning rate, or its peak. By default, PyTorch's: 0.001 for adamw");
  command.add_option("--weight-decay", arguments.weight_decay,
                     "By default, PyTorch's: 0.01 for adamw");
  command.add_option("--momentum", arguments.momentum, "For sgd, rmsprop and muon");
  command
      .add_option("--optimizer-option", arguments.optimizer_options,
                  "Any others, as in nesterov,beta2=0.99")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  command
      .add_option("--group", arguments.groups,
                  "Other options for what a pattern matches, as in '*.bias' weight_decay=0")
      ->type_name("PATTERN KEY=VALUE");
  command.add_option("--schedule", arguments.schedule, "How the learning rate falls")
      ->check(CLI::IsMember({"constant", "cosine", "linear", "step"}));
  command.add_option("--warmup", arguments.warmup,
                     "Updates over which the learning rate first rises");
  command.add_option("--schedule-steps", arguments.schedule_steps,
                     "Cosine and linear: by default, the whole run");
  command.add_option("--final-lr", arguments.final_lr, "Cosine and linear: by default, 0");
  command.add_option("--step-every", arguments.step_every,
                     "Step: updates from one fall to the next");
  command.add_option("--step-factor", arguments.step_factor, "Step: by default, 0.1");
}

void add_batch_size(CLI::App& command, Arguments& arguments) {
  command.add_option("--batch-size", arguments.fit.batch_size, "Samples in a batch")
      ->check(CLI::Range(1, 1 << 30))
      ->capture_default_str();
}

void add_training(CLI::App& command, Arguments& arguments) {
  command.add_option("-o,--output", arguments.output, "Where to write the trained model")
      ->required();
  command.add_option("--validation", arguments.validation, "Data to evaluate on after each epoch");
  command.add_option("--epochs", arguments.fit.epochs, "Passes over the data")
      ->check(CLI::Range(1, 1 << 30))
      ->capture_default_str();
  CLI::Option* checkpoint =
      command.add_option("--checkpoint", arguments.checkpoint,
                         "A .safetensors file, saved after each epoch and on Ctrl-C or SIGTERM");
  command
      .add_option("--checkpoint-every", arguments.fit.checkpoint_every,
                  "Also save after this many updates")
      ->check(CLI::Range(1, 1 << 30))
      ->needs(checkpoint);
  command.add_flag("--resume", arguments.fit.resume, "Go on from the checkpoint, if it exists")
      ->needs(checkpoint);
  command
      .add_option("--patience", arguments.fit.patience,
                  "Stop after this many epochs without a lower loss")
      ->check(CLI::Range(1, 1 << 30));
  command.add_flag("--keep-best", arguments.fit.keep_best,
                   "Write the epoch that had the lowest loss");
  command.add_flag("-q,--quiet", arguments.quiet, "Show no progress");
}

int run_program(int argc, char** argv) {
  CLI::App app("Trains ONNX models.", "onnxgrad");
  app.set_version_flag("--version", version());
  app.require_subcommand(1);
  Arguments arguments;
  void (*chosen)(const Arguments&) = nullptr;
  const auto add = [&](const char* name, const char* summary, void (*action)(const Arguments&),
                       std::initializer_list<void (*)(CLI::App&, Arguments&)> groups) {
    CLI::App* command =
        app.add_subcommand(name, summary)->callback([&chosen, action] { chosen = action; });
    command->add_option("model", arguments.model, "An .onnx file")->required();
    for (const auto group : groups) group(*command, arguments);
    if (action != run) command->add_flag("--json", arguments.json, "Print JSON");
    return command;
  };
  add("inspect", "Show a model's inputs, outputs, and what would be trained", inspect, {})
      ->add_flag("--dot", arguments.dot, "Print the graph for Graphviz")
      ->excludes("--json");
  add("train", "Train a model, and write it as ONNX", train,
      {add_running, add_training, add_batch_size, add_optimizer, add_step, add_loss, add_selection,
       add_precision});
  add("eval", "Print the loss and accuracy on labelled data", evaluate,
      {add_running, add_batch_size, add_loss});
  CLI::App* running = add("run", "Write a model's outputs for given inputs", run, {add_running});
  running->add_option("-o,--output", arguments.output, "The .npz file to write")->required();
  running->add_option("--outputs", arguments.tensors,
                      "Any tensors, by name. By default, the model's outputs");
  CLI::App* timing = add("bench", "Time AdamW steps on one batch", bench,
                         {add_running, add_step, add_loss, add_selection, add_precision});
  timing->add_flag("--limits", arguments.limits,
                   "Also measure this CPU's FMA peak and memory bandwidth");
  timing->add_option("--profile", arguments.profile,
                     "Also write each kernel's time, as a trace that Perfetto opens");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? Done : BadUsage;
  }
  catch_interrupts(arguments);
  set_threads(arguments.threads);
  chosen(arguments);
  if (std::fflush(stdout) != 0) throw Error("cannot write to standard output");
  return interrupted != 0 ? Stopped : Done;
}

}  // namespace
}  // namespace onnxgrad::cli

int main(int argc, char** argv) {
  using namespace onnxgrad::cli;
  try {
    return run_program(argc, argv);
  } catch (const Interrupted& stop) {
    if (stop.checkpoint.empty()) {
      std::fputs("interrupted: nothing was written\n", stderr);
    } else {
      std::fprintf(stderr, "interrupted: saved %s, from which --resume goes on\n",
                   stop.checkpoint.c_str());
    }
    return Stopped;
  } catch (const std::exception& error) {
    const bool exhausted = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
    std::fprintf(stderr, "error: %s\n", exhausted ? "out of memory" : error.what());
    return dynamic_cast<const UsageError*>(&error) != nullptr ? BadUsage : Failed;
  }
}
