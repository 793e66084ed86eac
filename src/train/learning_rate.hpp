// A trainer's learning rate, as its schedule and its caller move it.
#pragma once

#include <cmath>

#include "onnxgrad/optimizers.hpp"

namespace onnxgrad {

class LearningRate {
 public:
  explicit LearningRate(const Optimizer& optimizer);

  /// For the update that follows `steps` others.
  double after(int64_t steps) const;
  /// That over the peak, which is what a group's own rate is multiplied by.
  double share_after(int64_t steps) const { return peak_ > 0 ? after(steps) / peak_ : 1; }
  /// Whether the schedule takes its length from `fit`, and whether none of that is left.
  bool is_open() const;
  bool lacks_steps(int64_t steps) const { return is_open() && steps - origin >= length; }

  double chosen = NAN;             // Once it is set, the schedule is over.
  int64_t origin = 0, length = 0;  // Of an open schedule.

 private:
  LrSchedule schedule_;
  double peak_;
};

}  // namespace onnxgrad
