// The schedules' formulas.
#include "train/optimizers/learning_rate.hpp"

#include <algorithm>
#include <numbers>

#include "core/fail.hpp"
#include "options/schema.hpp"

namespace onnxgrad {

void validate(const LrSchedule& schedule) {
  std::visit(
      []<class Options>(const Options& options) {
        if constexpr (!std::is_empty_v<Options>) check_fields(options);
        if constexpr (requires { options.steps; }) {
          if (options.warmup > options.steps.value_or(options.warmup))
            fail("warmup is {}, which is more than the {} steps that include it", options.warmup,
                 options.steps.value_or(0));
        }
      },
      schedule);
}

LearningRate::LearningRate(const Optimizer& optimizer)
    : given_(optimizer.schedule), schedule_(given_), peak_(optimizer.options.number("lr")) {
  std::visit(
      [&](const auto& options) {
        if constexpr (requires { options.peak; }) peak_ = options.peak;
      },
      schedule_);
}

void LearningRate::plan(double peak, const LrSchedule& schedule) {
  peak_ = peak;
  schedule_ = std::holds_alternative<std::monostate>(given_) ? schedule : given_;
}

bool LearningRate::is_open() const {
  const auto has_no_steps = [](const auto& options) {
    if constexpr (requires { options.steps; }) {
      return !options.steps;
    } else {
      return false;
    }
  };
  return std::isnan(chosen) && std::visit(has_no_steps, schedule_);
}

double LearningRate::after(int64_t steps) const {
  if (!std::isnan(chosen)) return chosen;
  if (is_open()) steps -= origin;
  const auto rate = [&]<class Options>(const Options& options) -> double {
    if constexpr (std::is_empty_v<Options>) {
      return peak_;
    } else {
      const int64_t later = steps - options.warmup;
      if (later < 0)
        return peak_ * static_cast<double>(steps) / static_cast<double>(options.warmup);
      if constexpr (std::is_same_v<Options, StepDecay>) {
        const int64_t drops = later / options.every;
        return peak_ * std::pow(options.factor, static_cast<double>(drops));
      } else {
        const int64_t span = std::max<int64_t>(options.steps.value_or(length) - options.warmup, 1);
        const double done = std::min(static_cast<double>(later) / static_cast<double>(span), 1.0);
        const double left = std::is_same_v<Options, Cosine>
                                ? (1 + std::cos(std::numbers::pi * done)) / 2
                                : 1 - done;
        return options.final + (peak_ - options.final) * left;
      }
    }
  };
  return std::visit(rate, schedule_);
}

}  // namespace onnxgrad
