// Options by key and value, as the command line and the C interface take them.
#pragma once

#include "onnxgrad/trainer.hpp"

namespace onnxgrad::settings {

/// Keys that go together.
enum class Topic : uint8_t {
  Loading,
  Reading,
  Varying,
  BatchSize,
  Fitting,
  Optimizer,
  Step,
  Loss,
  Selection,
  Precision,
  Replicas,
};

/// What has been given. Whether it goes together shows only when it is turned into options.
struct Settings {
  LoadOptions load;
  Dataset dataset;

  std::vector<std::string> losses;
  std::string loss_output, labels = "labels";
  CrossEntropy cross_entropy;
  std::optional<double> delta, temperature;
  std::optional<std::string> pooling;

  std::string optimizer, schedule;
  std::optional<double> lr, weight_decay, momentum, final_lr, step_factor;
  std::optional<int64_t> schedule_steps, warmup, step_every;
  std::vector<std::string> optimizer_options, groups;

  bool lora = false;
  std::optional<int64_t> lora_rank;
  std::optional<double> lora_alpha;
  std::vector<std::string> lora_targets;
  std::optional<std::string> memory_limit;

  std::string precision = "fp32", loss_scale;
  std::optional<double> scale_initial, scale_edge, scale_threshold;
  std::optional<int64_t> scale_period;
  std::vector<std::string> scale_track;
  TrainerOptions trainer;

  std::string validation;
  bool quiet = false;
  FitOptions fit;
};

struct Key {
  /// How many words follow it on a command line. Each of Several is set by itself, and a Pair is
  /// set as one value, with a space between.
  enum class Takes : uint8_t { Nothing, One, OneEachTime, Several, Pair };

  std::string name;  // With hyphens.
  Topic topic;
  Takes takes;
  std::string placeholder, help;
  /// Replaces the value, or adds to a list. A bad one changes nothing.
  std::function<void(const std::string&)> set;
};

/// All keys, each of which writes to `settings`.
std::vector<Key> keys_of(Settings& settings);

TrainerOptions trainer_options(const Settings& given);
FitOptions fit_options(const Settings& given);

/// Whatever the locale.
std::optional<double> as_number(std::string_view text);

}  // namespace onnxgrad::settings
