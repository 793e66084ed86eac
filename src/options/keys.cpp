// The name, help and range of each key.
#include <charconv>
#include <cmath>

#include "core/fail.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "options/settings.hpp"

namespace onnxgrad::settings {
namespace {

using Takes = Key::Takes;

struct Range {
  double least = -INFINITY, most = INFINITY;
};
constexpr Range kCount{1, 1 << 30}, kPositive{0x1p-1000};

template <class T>
T parsed(const std::string& text, Range range) {
  if constexpr (std::is_same_v<T, bool>) {
    if (!contains(std::array{"true", "false", "1", "0"}, lowercase(text)))
      fail("it must be true or false, but is \"{}\"", text);
    return text == "1" || lowercase(text) == "true";
  } else if constexpr (std::is_same_v<T, char>) {
    if (text == "tab" || text == "\\t") return '\t';
    if (text.size() != 1) fail("it must be one character, or tab, but is \"{}\"", text);
    return text[0];
  } else if constexpr (std::is_arithmetic_v<T>) {
    T value{};
    const std::string_view digits = trimmed(text).substr(trimmed(text).starts_with('+') ? 1 : 0);
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
    if (error != std::errc() || end != digits.end())
      fail("it must be a {}number, but is \"{}\"", std::is_integral_v<T> ? "whole " : "", text);
    if (value > range.most) fail("it must be at most {}, but is {}", range.most, text);
    if (value < range.least)
      fail("it must be {}, but is {}", range.least < 1 ? "positive" : "at least 1", text);
    return value;
  } else {
    return text;
  }
}

class Table {
 public:
  std::vector<Key> keys;
  Topic topic{};

  void add(const char* name, Takes takes, const char* placeholder, const char* help,
           const std::function<void(const std::string&)>& set) {
    keys.push_back({name, topic, takes, placeholder, help, set});
  }
  template <class T>
  void add(const char* name, T& target, const char* help, Range range = {}) {
    add_value<T>(name, target, help, range);
  }
  template <class T>
  void add(const char* name, std::optional<T>& target, const char* help, Range range = {}) {
    add_value<T>(name, target, help, range);
  }
  /// Numbers, with commas between them.
  template <class T>
  void add(const char* name, std::vector<T>& target, const char* help) {
    add(name, Takes::OneEachTime, "N,N", help, [&target](std::string text) {
      std::vector<T> values = target;
      do values.push_back(parsed<T>(take_until(text, ','), {}));
      while (!text.empty());
      target = values;
    });
  }
  void add(const char* name, std::vector<std::string>& target, Takes takes, const char* placeholder,
           const char* help) {
    add(name, takes, placeholder, help,
        [&target](const std::string& text) { target.push_back(text); });
  }

 private:
  template <class T, class Target>
  void add_value(const char* name, Target& target, const char* help, Range range) {
    const char* placeholder = std::is_floating_point_v<T>              ? "NUMBER"
                              : std::is_integral_v<T> && sizeof(T) > 1 ? "INT"
                                                                       : "TEXT";
    add(name, std::is_same_v<T, bool> ? Takes::Nothing : Takes::One, placeholder, help,
        [&target, range](const std::string& text) { target = parsed<T>(text, range); });
  }
};

void add_loading(Table& table, LoadOptions& load) {
  table.topic = Topic::Loading;
  table.add("device", load.device, "cpu, the default, or cuda, or such as cuda:1");
  table.add("tf32", load.tf32, "Let a GPU multiply float32 as TF32");
  table.add("conv", Takes::OneEachTime, "KEY=VALUE",
            "partials=float|half, or algorithm=auto|direct", [&load](std::string text) {
              const std::string key = take_until(text, '=');
              load.conv.set(key, text);
            });
  table.add("class-names", Takes::OneEachTime, "A,B,C",
            "The class of each output, where the file does not say", [&load](std::string text) {
              do load.class_names.push_back(take_until(text, ','));
              while (!text.empty());
            });
}

void add_reading(Table& table, Dataset& data) {
  table.topic = Topic::Reading;
  table.add("label", data.label, Takes::Several, "COLUMN", "CSV: the labels' column, or several");
  table.add("ignore", data.ignore, Takes::Several, "COLUMN", "CSV: columns to leave out");
  table.add("separator", data.separator, "CSV: such as ';' or tab. By default, the file shows it");
  table.add("decimal", data.decimal, "CSV: the decimal mark. By default, the file shows it");
  table.add(
      "image-size", data.image_size,
      "Images: height and width, or one number, if the model leaves them open. By default, 224");
  table.add("mean", data.mean,
            "Images: pixels from 0 to 1 become (pixel - mean) / std. One number, or one for each "
            "channel. By default, both are what the model expects");
  table.add("std", data.std, "Images: see --mean");
  table.topic = Topic::Varying;
  table.add("flip", data.flip, "Images: mirror half of them while training");
  table.add("crop", data.crop, "Images: take a random part of each while training");
}

void add_fitting(Table& table, Settings& given) {
  FitOptions& fit = given.fit;
  table.topic = Topic::BatchSize;
  table.add("batch-size", fit.batch_size,
            "Samples in a batch. By default, up to 64, as suits the data", kCount);
  table.topic = Topic::Fitting;
  table.add("epochs", fit.epochs, "Passes over the data. By default, 1", kCount);
  table.add("validation", given.validation,
            "Data to evaluate on after each epoch, or a share to hold out, such as 0.1");
  table.add("patience", fit.patience,
            "Stop after this many epochs without a lower loss, and end with the best", kCount);
  table.add("keep-best", fit.keep_best, "End with the epoch that had the lowest loss");
  table.add("checkpoint", fit.checkpoint,
            "A .safetensors file, saved after each epoch and when the run ends early");
  table.add("checkpoint-every", fit.checkpoint_every, "Also save after this many updates", kCount);
  table.add("resume", fit.resume,
            "Go on from the checkpoint, or from where an earlier run ended early");
  table.add("standardize", fit.standardize,
            "On by default. With =false, a table's columns and target stay raw");
  table.add("report", fit.report, "Write an HTML page about the run");
  table.add("quiet", given.quiet, "Show no progress");
}

void add_optimizer(Table& table, Settings& given) {
  table.topic = Topic::Optimizer;
  table.add("optimizer", given.optimizer,
            "adamw (the default), adam, sgd, rmsprop, adagrad, adadelta, lamb or muon");
  table.add("lr", given.lr,
            "The learning rate, or its peak. By default, it is chosen, or with --optimizer it is "
            "PyTorch's");
  table.add("weight-decay", given.weight_decay, "By default, PyTorch's: 0.01 for adamw");
  table.add("momentum", given.momentum, "For sgd, rmsprop and muon");
  table.add("optimizer-option", given.optimizer_options, Takes::OneEachTime, "KEY=VALUE",
            "Any others, as in nesterov,beta2=0.99");
  table.add("group", given.groups, Takes::Pair, "PATTERN KEY=VALUE",
            "Other options for what a pattern matches, as in '*.bias' weight_decay=0");
  table.add("schedule", Takes::One, "TEXT", "How the rate falls: constant, cosine, linear or step",
            [&given](const std::string& name) {
              const std::vector<std::string> names{"constant", "cosine", "linear", "step"};
              if (!contains(names, name))
                fail("there is no schedule \"{}\": the choices are {}", name,
                     choices_for(name, names));
              given.schedule = name;
            });
  table.add("warmup", given.warmup, "Updates over which the learning rate first rises");
  table.add("schedule-steps", given.schedule_steps, "Cosine and linear: by default, the whole run");
  table.add("final-lr", given.final_lr, "Cosine and linear: by default, 0");
  table.add("step-every", given.step_every, "Step: updates from one fall to the next");
  table.add("step-factor", given.step_factor, "Step: by default, 0.1");
}

void add_step(Table& table, Settings& given) {
  table.topic = Topic::Step;
  table.add("accumulate", given.trainer.accumulate, "Batches for each update. By default, 1",
            kCount);
  table.add("clip-norm", given.trainer.clip_norm, "The largest norm of all gradients together",
            kPositive);
  table.add("memory-limit", given.memory_limit,
            "Recompute activations until a step fits, beside weights and optimizer state. Such as "
            "200MiB");
}

void add_loss(Table& table, Settings& given) {
  CrossEntropy& options = given.cross_entropy;
  table.topic = Topic::Loss;
  table.add(
      "loss", given.losses, Takes::OneEachTime, "TEXT",
      "cross_entropy, binary_cross_entropy, mse, l1, huber, contrastive, output:NAME for a "
      "loss that the graph computes, or graph:FILE. By default, it follows from the model and "
      "the labels. Repeat it for a sum, each as in 0.5*mse,output=boxes,labels=targets");
  table.add("loss-output", given.loss_output,
            "The tensor that the loss reads. By default, the first float output");
  table.add("labels", given.labels, "The labels' key among arrays. By default, labels");
  table.add("ignore-index", options.ignore_index,
            "Cross-entropy: a label to skip. By default, -100");
  table.add("label-smoothing", options.label_smoothing, "Cross-entropy: from 0 to 1");
  table.add("class-weight", options.weight, "Cross-entropy: one for each class");
  table.add("axis", options.axis, "Cross-entropy: the axis of the classes");
  table.add("shift", options.shift, "Cross-entropy: 1 predicts the next token");
  table.add("delta", given.delta, "Huber: where it turns linear. By default, 1");
  table.add("temperature", given.temperature, "Contrastive: by default, 0.05");
  table.add("pooling", given.pooling, "Contrastive: mean or cls");
}

void add_selection(Table& table, Settings& given) {
  table.topic = Topic::Selection;
  table.add("trainable", given.trainer.trainable, Takes::Several, "PATTERN",
            "Train only what these glob patterns match");
  table.add("frozen", given.trainer.frozen, Takes::Several, "PATTERN",
            "Do not train what these glob patterns match");
  table.add("lora", given.lora, "Train LoRA adapters. Any of the next three says so too");
  table.add("lora-rank", given.lora_rank, "By default, 8", {1, 1 << 16});
  table.add("lora-alpha", given.lora_alpha, "By default, 16", kPositive);
  table.add("lora-targets", given.lora_targets, Takes::Several, "PATTERN",
            "Glob patterns. By default, every layer");
  table.add("seed", Takes::One, "INT", "Fixes shuffling and dropout. By default, 0",
            [&given](const std::string& text) {
              given.trainer.seed =
                  text.starts_with('-') ? parsed<int64_t>(text, {}) : parsed<uint64_t>(text, {});
            });
}

void add_precision(Table& table, Settings& given) {
  table.topic = Topic::Precision;
  table.add("precision", given.precision, "fp32 (the default), bf16, fp16 or fp8");
  table.add("loss-scale", given.loss_scale,
            "A number, or auto. By default, auto for fp16, and else none");
  table.add("loss-scale-initial", given.scale_initial,
            "Automatic scale: where it starts. By default, 1");
  table.add("loss-scale-edge", given.scale_edge,
            "Automatic scale: the share of float16's range from which a gradient is large. By "
            "default, 0.125");
  table.add(
      "loss-scale-threshold", given.scale_threshold,
      "Automatic scale: the share of large gradients above which it halves. By default, 1e-7");
  table.add("loss-scale-period", given.scale_period,
            "Automatic scale: steps from one count to the next. By default, 1");
  table.add("loss-scale-track", given.scale_track, Takes::Several, "TEXT",
            "Automatic scale: all, conv_matmul, or tensors by name");
}

void add_replicas(Table& table, Settings& given) {
  table.topic = Topic::Replicas;
  table.add("distributed", given.trainer.distributed,
            "Each process of the MPI job is one replica. The command assumes it under mpirun");
  table.add("shard-optimizer", given.trainer.shard_optimizer,
            "Split the optimizer's state among the replicas");
}

}  // namespace

std::vector<Key> keys_of(Settings& settings) {
  Table table;
  add_loading(table, settings.load);
  add_reading(table, settings.dataset);
  for (const auto add :
       {add_fitting, add_optimizer, add_step, add_loss, add_selection, add_precision, add_replicas})
    add(table, settings);
  return std::move(table.keys);
}

}  // namespace onnxgrad::settings
