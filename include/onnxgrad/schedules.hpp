// Learning rates that follow the number of applied updates.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "onnxgrad/options.hpp"

#pragma GCC visibility push(default)
namespace onnxgrad {

// In each, update t of the first `warmup` has `peak * t / warmup`, counted from 0.

/// The options that Cosine and Linear share.
template <class Schema, class Decline>
inline void describe_decline(Schema& schema, Decline& self) {
  schema.topic(OptionTopic::Optimizer);
  schema.add("peak", self.peak, "The highest rate.",
             {.least = 0, .key = "-", .is_positional = true, .is_required = true});
  schema.add("steps", self.steps,
             "The updates until the rate reaches its final value, with the warm-up. By default, "
             "those of each call of fit.",
             {.least = 1, .key = "schedule-steps", .is_positional = true});
  schema.add("warmup", self.warmup, "The updates over which the rate first rises from 0.",
             {.least = 0, .is_positional = true});
  schema.add("final", self.final, "The rate at the end, where it stays.",
             {.least = 0, .key = "final-lr", .is_positional = true});
}

/// Half a cosine from `peak` to `final`.
struct Cosine {
  double peak;
  std::optional<int64_t> steps{};
  int64_t warmup = 0;
  double final = 0;

  template <class Schema>
  void describe(Schema& schema) {
    describe_decline(schema, *this);
  }
};

/// The same along a straight line.
struct Linear {
  double peak;
  std::optional<int64_t> steps{};
  int64_t warmup = 0;
  double final = 0;

  template <class Schema>
  void describe(Schema& schema) {
    describe_decline(schema, *this);
  }
};

/// Multiplies by `factor` after `every` updates, counted from the end of the warm-up.
struct StepDecay {
  double peak;
  int64_t every;
  double factor;
  int64_t warmup = 0;

  template <class Schema>
  void describe(Schema& schema) {
    schema.topic(OptionTopic::Optimizer);
    schema.add("peak", peak, "The highest rate.",
               {.least = 0, .key = "-", .is_positional = true, .is_required = true});
    schema.add("every", every, "The updates from one fall to the next.",
               {.least = 1, .key = "step-every", .is_positional = true, .is_required = true});
    schema.add("factor", factor,
               "What each fall multiplies the rate by. As a flag, it is 0.1 by default.",
               {.least = 0, .key = "step-factor", .is_positional = true, .is_required = true});
    schema.add("warmup", warmup, "The updates over which the rate first rises from 0.",
               {.least = 0, .is_positional = true});
  }
};

using LrSchedule = std::variant<std::monostate, Cosine, Linear, StepDecay>;

/// Refuses arguments that are out of range.
void validate(const LrSchedule& schedule);

}  // namespace onnxgrad
#pragma GCC visibility pop
