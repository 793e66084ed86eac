// Learning rates that follow the number of applied updates.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#pragma GCC visibility push(default)
namespace onnxgrad {

// In each, update t of the first `warmup` has `peak * t / warmup`, counted from 0.

/// Half a cosine from `peak` to `final`, where it stays. `steps` includes the warm-up. Without it,
/// the schedule spans each call of `fit`.
struct Cosine {
  double peak;
  std::optional<int64_t> steps{};
  int64_t warmup = 0;
  double final = 0;
};

/// The same along a straight line.
struct Linear {
  double peak;
  std::optional<int64_t> steps{};
  int64_t warmup = 0;
  double final = 0;
};

/// Multiplies by `factor` after `every` updates, counted from the end of the warm-up.
struct StepDecay {
  double peak;
  int64_t every;
  double factor;
  int64_t warmup = 0;
};

using LrSchedule = std::variant<std::monostate, Cosine, Linear, StepDecay>;

/// Refuses arguments that are out of range.
void validate(const LrSchedule& schedule);

}  // namespace onnxgrad
#pragma GCC visibility pop
