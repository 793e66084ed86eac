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

  std::string loss = "auto", loss_output, labels = "labels";
  CrossEntropy cross_entropy;
  std::string optimizer = "adamw";
  std::optional<double> lr, weight_decay, momentum;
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

Model load_for_training(const Arguments& arguments);
TrainerOptions trainer_options(const Arguments& arguments);

void inspect(const Arguments& arguments);
void train(const Arguments& arguments);
void evaluate(const Arguments& arguments);
void run(const Arguments& arguments);
void bench(const Arguments& arguments);

}  // namespace onnxgrad::cli
