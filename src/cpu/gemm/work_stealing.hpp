// A worker that has run out of tasks takes some rows of another's, from wherever they have got to.
// So long tasks end together, though cores differ in speed. Each sum keeps its order.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "cpu/kernels.hpp"

namespace onnxgrad::cpu {

/// Rows of a product on their way through the slabs of its depth, a strip at a time.
struct WorkItem {
  int64_t task;
  Range rows;
  int64_t kc_block, kc_blocks;
  Lines<float> sums;  // Of `rows`.
  bool emits;         // The sums are yet to go through the expression.
  Range mc_block{rows.first, 0};

  /// To the next strip, if there is one.
  bool advance(int64_t mc) {
    const bool wraps = mc_block.end() == rows.end();
    const int64_t first = wraps ? rows.first : mc_block.end();
    mc_block = {first, std::min(mc, rows.end() - first)};
    return !wraps || ++kc_block < kc_blocks;
  }
  /// The rows after the strip, once for each slab that they have to go through.
  int64_t left() const {
    return kc_block < kc_blocks
               ? rows.end() - mc_block.end() + (kc_blocks - 1 - kc_block) * rows.count
               : 0;
  }
  /// Gives up about half of what is left, at a multiple of `grain`, if that gains time. The taker
  /// loses the time of `overhead` rows in each slab.
  std::optional<WorkItem> split(int64_t grain, int64_t overhead);
};

class RowStealer {
 public:
  explicit RowStealer(int workers) : slots_(workers) {}

  /// Others may take from it, until it has come to its end.
  void offer(int worker, const WorkItem& item);
  /// Advances what the worker has offered, and copies that to `item`.
  bool advance(int worker, int64_t mc, WorkItem& item);
  /// Splits the stint that has the most left.
  std::optional<WorkItem> take(int64_t grain, int64_t overhead);

 private:
  struct alignas(kAlignment) Slot {
    std::mutex mutex;
    WorkItem item{};
    std::atomic<int64_t> left = 0;  // The stint's, for a look without the lock.
  };

  std::vector<Slot> slots_;
};

}  // namespace onnxgrad::cpu
