// Dependencies between launches, and two passes that reorder launches to shorten the lifetimes of
// buffers and to bring together those that can fuse.
#pragma once

#include "passes/schedule/schedule.hpp"

namespace onnxgrad::ir {

/// Tracks read-after-write, write-after-read and write-after-write hazards. `record` takes launches
/// in order, and `before` lists the recorded ones that another launch must follow. Checks and
/// guards keep their order, and state is written after all of them: that is the commit point.
class Hazards {
 public:
  explicit Hazards(const Schedule& schedule);

  std::vector<int> before(const Launch& launch) const;
  void record(const Launch& launch, int position);
  /// The launches that have read a buffer since it was last written.
  const std::vector<int>& readers(int buffer) const { return readers_[buffer]; }

 private:
  const Schedule& schedule_;
  std::vector<int> writers_;
  std::vector<std::vector<int>> readers_;
  int last_effect_ = -1;
};

/// Moves two kinds of launch to just before their first reader: matmuls whose result is much larger
/// than their operands, and elementwise work on weights alone, such as dequantization.
void delay_large_results(Schedule& schedule);

/// Moves updates, reductions and small launches as early as they can go. Their operands then die
/// sooner, and they stand next to the launches that they can join.
void hoist_eager_launches(Schedule& schedule);

}  // namespace onnxgrad::ir
