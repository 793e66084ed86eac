// A struct for each kind of optimizer. `make generated` writes this file from
// src/train/optimizers/optimizers.cpp.
#pragma once

#include "onnxgrad/optimizer.hpp"

namespace onnxgrad {

/// Adam with decoupled weight decay, as in PyTorch.
struct AdamW {
  /// The learning rate, or the peak of its schedule.
  double lr = 0.001;
  /// How much of each of its two running means is kept.
  std::pair<double, double> betas{0.9, 0.999};
  /// Keeps a divisor away from zero.
  double eps = 1e-08;
  /// The strength of the pull towards zero.
  double weight_decay = 0.01;
  /// Divide by the largest second moment so far.
  bool amsgrad = false;
  /// Raise the loss, and not lower it.
  bool maximize = false;
  LrSchedule schedule{};
  Groups groups{};

  operator Optimizer() const {  // NOLINT(google-explicit-constructor)
    return {"adamw",
            {{"lr", option_value(lr)},
             {"betas", option_value(betas)},
             {"eps", option_value(eps)},
             {"weight_decay", option_value(weight_decay)},
             {"amsgrad", option_value(amsgrad)},
             {"maximize", option_value(maximize)}},
            schedule,
            groups};
  }
};

/// Adam, as in PyTorch.
struct Adam {
  /// The learning rate, or the peak of its schedule.
  double lr = 0.001;
  /// How much of each of its two running means is kept.
  std::pair<double, double> betas{0.9, 0.999};
  /// Keeps a divisor away from zero.
  double eps = 1e-08;
  /// The strength of the pull towards zero.
  double weight_decay = 0.0;
  /// Divide by the largest second moment so far.
  bool amsgrad = false;
  /// Raise the loss, and not lower it.
  bool maximize = false;
  LrSchedule schedule{};
  Groups groups{};

  operator Optimizer() const {  // NOLINT(google-explicit-constructor)
    return {"adam",
            {{"lr", option_value(lr)},
             {"betas", option_value(betas)},
             {"eps", option_value(eps)},
             {"weight_decay", option_value(weight_decay)},
             {"amsgrad", option_value(amsgrad)},
             {"maximize", option_value(maximize)}},
            schedule,
            groups};
  }
};

/// Stochastic gradient descent, as in PyTorch.
struct SGD {
  /// The learning rate, or the peak of its schedule.
  double lr = 0.001;
  /// How much of the last direction is kept.
  double momentum = 0.0;
  /// How much of each gradient is left out of the momentum.
  double dampening = 0.0;
  /// The strength of the pull towards zero.
  double weight_decay = 0.0;
  /// Use Nesterov's look-ahead momentum.
  bool nesterov = false;
  /// Raise the loss, and not lower it.
  bool maximize = false;
  LrSchedule schedule{};
  Groups groups{};

  operator Optimizer() const {  // NOLINT(google-explicit-constructor)
    return {"sgd",
            {{"lr", option_value(lr)},
             {"momentum", option_value(momentum)},
             {"dampening", option_value(dampening)},
             {"weight_decay", option_value(weight_decay)},
             {"nesterov", option_value(nesterov)},
             {"maximize", option_value(maximize)}},
            schedule,
            groups};
  }
};

/// RMSprop, as in PyTorch.
struct RMSprop {
  /// The learning rate, or the peak of its schedule.
  double lr = 0.01;
  /// How much of the running mean of squares is kept.
  double alpha = 0.99;
  /// Keeps a divisor away from zero.
  double eps = 1e-08;
  /// The strength of the pull towards zero.
  double weight_decay = 0.0;
  /// How much of the last direction is kept.
  double momentum = 0.0;
  /// Divide by the deviation, and not by the root mean square.
  bool centered = false;
  /// Raise the loss, and not lower it.
  bool maximize = false;
  LrSchedule schedule{};
  Groups groups{};

  operator Optimizer() const {  // NOLINT(google-explicit-constructor)
    return {"rmsprop",
            {{"lr", option_value(lr)},
             {"alpha", option_value(alpha)},
             {"eps", option_value(eps)},
             {"weight_decay", option_value(weight_decay)},
             {"momentum", option_value(momentum)},
             {"centered", option_value(centered)},
             {"maximize", option_value(maximize)}},
            schedule,
            groups};
  }
};

/// Adagrad, as in PyTorch.
struct Adagrad {
  /// The learning rate, or the peak of its schedule.
  double lr = 0.01;
  /// The rate is divided by 1 + lr_decay * updates.
  double lr_decay = 0.0;
  /// The strength of the pull towards zero.
  double weight_decay = 0.0;
  /// Where the sum of squares starts.
  double initial_accumulator_value = 0.0;
  /// Keeps a divisor away from zero.
  double eps = 1e-10;
  /// Raise the loss, and not lower it.
  bool maximize = false;
  LrSchedule schedule{};
  Groups groups{};

  operator Optimizer() const {  // NOLINT(google-explicit-constructor)
    return {"adagrad",
            {{"lr", option_value(lr)},
             {"lr_decay", option_value(lr_decay)},
             {"weight_decay", option_value(weight_decay)},
             {"initial_accumulator_value", option_value(initial_accumulator_value)},
             {"eps", option_value(eps)},
             {"maximize", option_value(maximize)}},
            schedule,
            groups};
  }
};

/// Adadelta, as in PyTorch.
struct Adadelta {
  /// The learning rate, or the peak of its schedule.
  double lr = 1.0;
  /// How much of its running means of squares is kept.
  double rho = 0.9;
  /// Keeps a divisor away from zero.
  double eps = 1e-06;
  /// The strength of the pull towards zero.
  double weight_decay = 0.0;
  /// Raise the loss, and not lower it.
  bool maximize = false;
  LrSchedule schedule{};
  Groups groups{};

  operator Optimizer() const {  // NOLINT(google-explicit-constructor)
    return {"adadelta",
            {{"lr", option_value(lr)},
             {"rho", option_value(rho)},
             {"eps", option_value(eps)},
             {"weight_decay", option_value(weight_decay)},
             {"maximize", option_value(maximize)}},
            schedule,
            groups};
  }
};

/// As in its paper: AdamW's direction, scaled for each tensor to the size of the weight.
struct LAMB {
  /// The learning rate, or the peak of its schedule.
  double lr = 0.001;
  /// How much of each of its two running means is kept.
  std::pair<double, double> betas{0.9, 0.999};
  /// Keeps a divisor away from zero.
  double eps = 1e-06;
  /// The strength of the pull towards zero.
  double weight_decay = 0.01;
  LrSchedule schedule{};
  Groups groups{};

  operator Optimizer() const {  // NOLINT(google-explicit-constructor)
    return {"lamb",
            {{"lr", option_value(lr)},
             {"betas", option_value(betas)},
             {"eps", option_value(eps)},
             {"weight_decay", option_value(weight_decay)}},
            schedule,
            groups};
  }
};

/// Muon, as in PyTorch. A conv weight counts as a matrix of its first axis by the rest, and a
/// vector gets AdamW.
struct Muon {
  /// The learning rate, or the peak of its schedule.
  double lr = 0.001;
  /// The strength of the pull towards zero.
  double weight_decay = 0.1;
  /// How much of the last direction is kept.
  double momentum = 0.95;
  /// Use Nesterov's look-ahead momentum.
  bool nesterov = true;
  /// Of the Newton-Schulz polynomial.
  std::array<double, 3> ns_coefficients{3.4445, -4.775, 2.0315};
  /// Keeps a divisor away from zero.
  double eps = 1e-07;
  /// The rounds of Newton-Schulz iteration.
  int64_t ns_steps = 5;
  /// How the rate follows a matrix's shape, by default as originally.
  std::string adjust_lr_fn{};
  LrSchedule schedule{};
  Groups groups{};

  operator Optimizer() const {  // NOLINT(google-explicit-constructor)
    return {"muon",
            {{"lr", option_value(lr)},
             {"weight_decay", option_value(weight_decay)},
             {"momentum", option_value(momentum)},
             {"nesterov", option_value(nesterov)},
             {"ns_coefficients", option_value(ns_coefficients)},
             {"eps", option_value(eps)},
             {"ns_steps", option_value(ns_steps)},
             {"adjust_lr_fn", option_value(adjust_lr_fn)}},
            schedule,
            groups};
  }
};

/// Lion, as in its paper: steps by the sign of the momentum, with half of Adam's state.
struct Lion {
  /// The learning rate, or the peak of its schedule.
  double lr = 0.0001;
  /// How much of each of its two running means is kept.
  std::pair<double, double> betas{0.9, 0.99};
  /// The strength of the pull towards zero.
  double weight_decay = 0.0;
  LrSchedule schedule{};
  Groups groups{};

  operator Optimizer() const {  // NOLINT(google-explicit-constructor)
    return {"lion",
            {{"lr", option_value(lr)},
             {"betas", option_value(betas)},
             {"weight_decay", option_value(weight_decay)}},
            schedule,
            groups};
  }
};

}  // namespace onnxgrad
