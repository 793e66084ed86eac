// Choosing the order of steps.
#pragma once

#include "passes/schedule/schedule.hpp"

namespace onnxgrad::ir {

/// Follows steps in order, and tells which earlier ones a further step must wait for. Checks and
/// guards keep their order, and state is written after all of them: that is the commit point.
class Hazards {
 public:
  explicit Hazards(const Schedule& schedule);

  std::vector<int> before(const Launch& launch) const;
  void record(const Launch& launch, int position);
  /// The steps that have read a buffer since it was last written.
  const std::vector<int>& readers(int buffer) const { return readers_[buffer]; }

 private:
  const Schedule& schedule_;
  std::vector<int> writers_;
  std::vector<std::vector<int>> readers_;
  int last_effect_ = -1;
};

/// Moves to just before its first reader a product that is much larger than its operands, and what
/// is made of weights alone, such as a dequantized one.
void delay_large_results(Schedule& schedule);

/// Moves updates, reductions and small steps as early as they can go. Their operands then die
/// sooner, and they stand next to the steps that they can join.
void hoist_eager_launches(Schedule& schedule);

}  // namespace onnxgrad::ir
