// An optimizer of any kind. optimizers.hpp has a struct for each kind, which converts to this.
#pragma once

#include <string_view>

#include "onnxgrad/options.hpp"
#include "onnxgrad/schedules.hpp"

#pragma GCC visibility push(default)
namespace onnxgrad {

/// Other options, as `set_option` names them, for the weights that a glob pattern matches. A later
/// group overrides an earlier. A group's `lr` moves in proportion with the optimizer's.
using Groups = std::vector<std::pair<std::string, std::map<std::string, double>>>;

struct Optimizer {
  std::string name = "adamw";
  /// Those that are left out have their defaults.
  OptionValues options{};
  /// It takes the place of the option `lr`.
  LrSchedule schedule{};
  Groups groups{};
};

/// The optimizer of that name, such as "adamw", with its defaults. Case is ignored.
Optimizer optimizer_named(std::string_view name);
inline std::string_view name_of(const Optimizer& optimizer) { return optimizer.name; }

/// Sets a number, or a boolean as 0 or 1. The parts of `betas` are "beta1" and "beta2", and those
/// of `ns_coefficients` "ns_a", "ns_b" and "ns_c".
void set_option(Optimizer& optimizer, std::string_view name, double value);

/// Refuses arguments that are out of range.
void validate(const Optimizer& optimizer);

}  // namespace onnxgrad
#pragma GCC visibility pop
