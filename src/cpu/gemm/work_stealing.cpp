// Where a stint is cut, and the locks around that.
#include "cpu/gemm/work_stealing.hpp"

namespace onnxgrad::cpu {

std::optional<WorkItem> WorkItem::split(int64_t grain, int64_t overhead) {
  // The rows after the strip can go on from this slab, and those before it from the next.
  WorkItem best = *this;
  int64_t most = 0;
  for (const bool is_before : {false, true}) {
    const int64_t from = kc_block + (is_before ? 1 : 0), turns = kc_blocks - from;
    if (turns <= 0) break;
    const int64_t wanted = std::max<int64_t>(left() / turns - overhead, 0) / 2;
    const auto nearest = [&](int64_t row) { return (row + grain / 2) / grain * grain; };
    const int64_t cut = is_before
                            ? std::min(nearest(rows.first + wanted), mc_block.first / grain * grain)
                            : std::max(nearest(std::max<int64_t>(rows.end() - wanted, 0)),
                                       round_up(mc_block.end(), grain));
    const Range taken =
        is_before ? Range{rows.first, cut - rows.first} : Range{cut, rows.end() - cut};
    const int64_t gain = std::min(taken.count * turns, left() - (taken.count + overhead) * turns);
    if (gain <= most) continue;
    most = gain;
    best = {task, taken, from, kc_blocks, {sums[taken.first - rows.first], sums.pitch}, emits};
  }
  if (most == 0) return std::nullopt;
  if (best.kc_block > kc_block) {
    rows.first += best.rows.count;
    sums.first = sums[best.rows.count];
  }
  rows.count -= best.rows.count;
  return best;
}

void RowStealer::offer(int worker, const WorkItem& item) {
  Slot& slot = slots_[worker];
  const std::lock_guard lock(slot.mutex);
  slot.item = item;
}

bool RowStealer::advance(int worker, int64_t mc, WorkItem& item) {
  Slot& slot = slots_[worker];
  const std::lock_guard lock(slot.mutex);
  const bool goes_on = slot.item.advance(mc);
  item = slot.item;
  slot.left.store(item.left(), std::memory_order_relaxed);
  return goes_on;
}

std::optional<WorkItem> RowStealer::take(int64_t grain, int64_t overhead) {
  const auto left_of = [](const Slot& slot) { return slot.left.load(std::memory_order_relaxed); };
  Slot& slot = *std::ranges::max_element(slots_, {}, left_of);
  if (left_of(slot) <= overhead) return std::nullopt;
  const std::lock_guard lock(slot.mutex);
  std::optional<WorkItem> taken = slot.item.split(grain, overhead);
  slot.left.store(slot.item.left(), std::memory_order_relaxed);
  return taken;
}

}  // namespace onnxgrad::cpu
