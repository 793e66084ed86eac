// A trainer's learning rate, as its schedule and its caller move it.
#pragma once

#include <cmath>

#include "onnxgrad/optimizer.hpp"

namespace onnxgrad {

class LearningRate {
 public:
  explicit LearningRate(const Optimizer& optimizer);

  /// Replaces the optimizer's rate. `schedule` serves unless the optimizer has one of its own.
  void plan(double peak, const LrSchedule& schedule);

  /// For the update that follows `steps` others.
  double after(int64_t steps) const;
  /// Whether the schedule is the one from `plan`.
  bool is_planned() const { return std::holds_alternative<std::monostate>(given_); }
  double peak() const { return peak_; }
  /// The rate as a fraction of the peak. A group's own rate is multiplied by it.
  double share_after(int64_t steps) const { return peak_ > 0 ? after(steps) / peak_ : 1; }
  /// An open schedule has no `steps`, and takes its length from `fit`. It lacks steps once that
  /// length is used up.
  bool is_open() const;
  bool lacks_steps(int64_t steps) const { return is_open() && steps - origin >= length; }

  double chosen = NAN;             // From set_lr. Unless NaN, it overrides the schedule.
  int64_t origin = 0, length = 0;  // An open schedule's first step and length, in updates.

 private:
  LrSchedule given_, schedule_;
  double peak_;
};

}  // namespace onnxgrad
