// The subcommands, and what the command line gives them.
#pragma once

#include "onnxgrad/onnxgrad.hpp"

namespace onnxgrad::cli {

struct Arguments {
  std::string model, data, validation, output, profile;
  LoadOptions load;
  std::vector<std::pair<std::string, std::string>> ties;
  int threads = 0;
  bool json = false, dot = false, quiet = false, limits = false;
  std::vector<std::string> tensors;

  std::optional<int64_t> classes;

  std::vector<std::string> losses;
  std::string loss_output, labels = "labels";
  CrossEntropy cross_entropy;
  std::optional<double> delta, temperature;
  std::optional<std::string> pooling;

  std::string optimizer = "adamw", schedule;
  std::optional<double> lr, weight_decay, momentum, final_lr, step_factor;
  std::optional<int64_t> schedule_steps, warmup, step_every;
  std::vector<std::string> optimizer_options;
  std::vector<std::pair<std::string, std::string>> groups;

  bool lora = false;
  std::optional<int64_t> lora_rank;
  std::optional<double> lora_alpha;
  std::vector<std::string> lora_targets;
  std::string checkpoint;
  std::optional<std::string> memory_limit;

  std::string precision = "fp32", loss_scale;
  std::optional<double> scale_initial, scale_edge, scale_threshold;
  std::optional<int64_t> scale_period;
  std::vector<std::string> scale_track;
  TrainerOptions trainer;
  FitOptions fit;
};

/// A command line whose flags do not go together.
struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Ctrl-C or SIGTERM.
struct Interrupted {
  std::string checkpoint;  // That was saved, if any.
};

Model load_for_training(const Arguments& arguments);
TrainerOptions trainer_options(const Arguments& arguments);

void inspect(const Arguments& arguments);
void train(const Arguments& arguments);
void evaluate(const Arguments& arguments);
void run(const Arguments& arguments);
void bench(const Arguments& arguments);

}  // namespace onnxgrad::cli
