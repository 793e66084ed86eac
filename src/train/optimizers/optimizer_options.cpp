// Optimizers and their options by name.
#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "train/optimizers/update.hpp"

namespace onnxgrad {
namespace {

// In the order of the variant.
constexpr std::array<std::string_view, std::variant_size_v<Optimizer>> kOptimizerNames{
    "adamw", "adam", "sgd", "rmsprop", "adagrad", "adadelta", "lamb", "muon"};

/// Calls `visit(name, field)` for each number and truth.
template <class Options, class Visit>
void each_option(Options& options, const Visit& visit) {
#define ONNXGRAD_OPTION(name) \
  if constexpr (requires { options.name; }) visit(#name, options.name)
  ONNXGRAD_OPTION(lr);
  ONNXGRAD_OPTION(weight_decay);
  ONNXGRAD_OPTION(momentum);
  ONNXGRAD_OPTION(dampening);
  ONNXGRAD_OPTION(nesterov);
  ONNXGRAD_OPTION(eps);
  ONNXGRAD_OPTION(amsgrad);
  ONNXGRAD_OPTION(alpha);
  ONNXGRAD_OPTION(centered);
  ONNXGRAD_OPTION(lr_decay);
  ONNXGRAD_OPTION(initial_accumulator_value);
  ONNXGRAD_OPTION(rho);
  ONNXGRAD_OPTION(ns_steps);
  ONNXGRAD_OPTION(maximize);
#undef ONNXGRAD_OPTION
  if constexpr (requires { options.betas; }) {
    visit("beta1", options.betas.first);
    visit("beta2", options.betas.second);
  }
  if constexpr (requires { options.ns_coefficients; }) {
    for (size_t i = 0; i < 3; ++i)
      visit(std::array{"ns_a", "ns_b", "ns_c"}[i], options.ns_coefficients[i]);
  }
}

void check_range(std::string_view name, double value) {
  const auto require = [&](bool holds, std::string_view what, std::string_view range) {
    if (!holds) fail("{} must be {}, but is {}", what, range, value);
  };
  if (name.starts_with("beta")) {
    require(value >= 0 && value < 1, name == "beta1" ? "betas[0]" : "betas[1]",
            "at least 0 and below 1");
  } else if (name == "alpha" || name == "rho") {
    require(value >= 0 && value <= 1, name, "from 0 to 1");
  } else if (name == "ns_steps") {
    require(value >= 0 && value < 100, name, "from 0 to 99");
  } else if (name.starts_with("ns_")) {
    require(std::isfinite(value), "each of ns_coefficients", "finite");
  } else {
    require(value >= 0 && std::isfinite(value), name, "finite and not negative");
  }
}

void check_own_options(const Optimizer& optimizer) {
  std::visit(
      [](const auto& options) {
        each_option(options, [](std::string_view name, auto value) {
          check_range(name, static_cast<double>(value));
        });
        validate(options.schedule);
      },
      optimizer);
  if (const auto* sgd = std::get_if<SGD>(&optimizer);
      sgd != nullptr && sgd->nesterov && (sgd->momentum == 0 || sgd->dampening != 0)) {
    fail("nesterov needs a momentum, and no dampening");
  }
  if (const auto* muon = std::get_if<Muon>(&optimizer)) {
    const std::string rule = muon->adjust_lr_fn.value_or("original");
    if (rule != "original" && rule != "match_rms_adamw")
      fail("adjust_lr_fn must be \"original\" or \"match_rms_adamw\", but is \"{}\"", rule);
  }
}

template <size_t... kIndex>
std::array<Optimizer, sizeof...(kIndex)> all_optimizers(
    std::index_sequence<kIndex...> /*indices*/) {
  return {Optimizer(std::in_place_index<kIndex>)...};
}

}  // namespace

Optimizer optimizer_named(std::string_view name) {
  const std::string lower = lowercase(name);
  for (const Optimizer& each : all_optimizers(std::make_index_sequence<kOptimizerNames.size()>())) {
    if (name_of(each) == lower) return each;
  }
  fail("there is no optimizer \"{}\": the choices are {}", name,
       choices_for(name, std::vector<std::string>(kOptimizerNames.begin(), kOptimizerNames.end())));
}

std::string_view name_of(const Optimizer& optimizer) { return kOptimizerNames[optimizer.index()]; }

std::map<std::string, double> options_of(const Optimizer& optimizer) {
  std::map<std::string, double> all;
  const auto add = [&](const char* name, auto value) { all[name] = static_cast<double>(value); };
  std::visit([&](const auto& options) { each_option(options, add); }, optimizer);
  return all;
}

void set_option(Optimizer& optimizer, std::string_view name, double value) {
  std::vector<std::string> names;
  const auto set = [&]<class T>(std::string_view own, T& field) {
    if (names.emplace_back(own) != name) return;
    check_range(name, value);
    field = static_cast<T>(value);
    if (static_cast<double>(field) != value)
      fail("{} must be {}, but is {}", name, std::is_same_v<T, bool> ? "0 or 1" : "a whole number",
           value);
  };
  std::visit([&](auto& options) { each_option(options, set); }, optimizer);
  if (std::ranges::count(names, name) == 0)
    fail("\"{}\" is not an option of {}, which has {}", name, name_of(optimizer),
         choices_for(name, names));
}

void validate(const Optimizer& optimizer) {
  check_own_options(optimizer);
  for (const auto& group :
       std::visit([](const auto& options) { return options.groups; }, optimizer)) {
    within(fmt::format("the group \"{}\"", group.first), [&] {
      Optimizer changed = optimizer;
      for (const auto& [name, value] : group.second) set_option(changed, name, value);
      check_own_options(changed);
    });
  }
}

}  // namespace onnxgrad
