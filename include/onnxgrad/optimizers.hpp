// Optimizers, with PyTorch's argument names, defaults and arithmetic.
#pragma once

#include <string_view>
#include <utility>
#include <variant>

namespace onnxgrad {

struct SGD {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;
};

struct Adam {
  double lr = 1e-3;
  std::pair<double, double> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  bool amsgrad = false;
  bool maximize = false;
};

struct AdamW {
  double lr = 1e-3;
  std::pair<double, double> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool amsgrad = false;
  bool maximize = false;
};

using Optimizer = std::variant<AdamW, Adam, SGD>;

/// "adamw", "adam" or "sgd", in either case, with its defaults.
Optimizer optimizer_named(std::string_view name);
/// Refuses arguments that are out of range.
void validate(const Optimizer& optimizer);

}  // namespace onnxgrad
