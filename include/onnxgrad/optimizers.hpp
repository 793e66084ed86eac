// Optimizers, with PyTorch's argument names, defaults and arithmetic.
#pragma once

#include <array>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "onnxgrad/schedules.hpp"

#pragma GCC visibility push(default)
namespace onnxgrad {

/// Other options, as `set_option` names them, for the weights that a glob pattern matches. A later
/// group overrides an earlier. A group's `lr` moves in proportion with the optimizer's.
using Groups = std::vector<std::pair<std::string, std::map<std::string, double>>>;

// In each, a `schedule` takes the place of `lr`.

struct SGD {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;
  LrSchedule schedule{};
  Groups groups{};
};

struct Adam {
  double lr = 1e-3;
  std::pair<double, double> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  bool amsgrad = false;
  bool maximize = false;
  LrSchedule schedule{};
  Groups groups{};
};

struct AdamW {
  double lr = 1e-3;
  std::pair<double, double> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool amsgrad = false;
  bool maximize = false;
  LrSchedule schedule{};
  Groups groups{};
};

struct RMSprop {
  double lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;
  bool maximize = false;
  LrSchedule schedule{};
  Groups groups{};
};

struct Adagrad {
  double lr = 1e-2;
  double lr_decay = 0;
  double weight_decay = 0;
  double initial_accumulator_value = 0;
  double eps = 1e-10;
  bool maximize = false;
  LrSchedule schedule{};
  Groups groups{};
};

struct Adadelta {
  double lr = 1;
  double rho = 0.9;
  double eps = 1e-6;
  double weight_decay = 0;
  bool maximize = false;
  LrSchedule schedule{};
  Groups groups{};
};

/// As in its paper: AdamW's direction, scaled for each tensor to the size of the weight.
struct LAMB {
  double lr = 1e-3;
  std::pair<double, double> betas{0.9, 0.999};
  double eps = 1e-6;
  double weight_decay = 1e-2;
  LrSchedule schedule{};
  Groups groups{};
};

/// A weight of more than two axes counts as a matrix of its first by the rest. Vectors get AdamW.
struct Muon {
  double lr = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  std::array<double, 3> ns_coefficients{3.4445, -4.775, 2.0315};
  double eps = 1e-7;
  int64_t ns_steps = 5;
  std::optional<std::string> adjust_lr_fn{};  // "original" or "match_rms_adamw".
  LrSchedule schedule{};
  Groups groups{};
};

using Optimizer = std::variant<AdamW, Adam, SGD, RMSprop, Adagrad, Adadelta, LAMB, Muon>;

/// Such as "adamw", in either case, with its defaults.
Optimizer optimizer_named(std::string_view name);
std::string_view name_of(const Optimizer& optimizer);
/// Sets a number, or a truth as 0 or 1. The parts of `betas` are "beta1" and "beta2", and those of
/// `ns_coefficients` "ns_a", "ns_b" and "ns_c".
void set_option(Optimizer& optimizer, std::string_view name, double value);
/// Refuses arguments that are out of range.
void validate(const Optimizer& optimizer);

}  // namespace onnxgrad
#pragma GCC visibility pop
