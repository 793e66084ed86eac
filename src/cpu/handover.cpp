// Where a stint is cut, and the locks around that.
#include "cpu/handover.hpp"

namespace onnxgrad::cpu {

std::optional<Stint> Stint::split(int64_t grain, int64_t overhead) {
  // The rows after the strip can go on from this slab, and those before it from the next.
  Stint best = *this;
  int64_t most = 0;
  for (const bool is_before : {false, true}) {
    const int64_t from = slab + (is_before ? 1 : 0), turns = slabs - from;
    if (turns <= 0) break;
    const int64_t wanted = std::max<int64_t>(left() / turns - overhead, 0) / 2;
    const auto nearest = [&](int64_t row) { return (row + grain / 2) / grain * grain; };
    const int64_t cut = is_before
                            ? std::min(nearest(rows.first + wanted), strip.first / grain * grain)
                            : std::max(nearest(std::max<int64_t>(rows.end() - wanted, 0)),
                                       round_up(strip.end(), grain));
    const Range taken =
        is_before ? Range{rows.first, cut - rows.first} : Range{cut, rows.end() - cut};
    const int64_t gain = std::min(taken.count * turns, left() - (taken.count + overhead) * turns);
    if (gain <= most) continue;
    most = gain;
    best = {task, taken, from, slabs, {sums[taken.first - rows.first], sums.pitch}, emits};
  }
  if (most == 0) return std::nullopt;
  if (best.slab > slab) {
    rows.first += best.rows.count;
    sums.first = sums[best.rows.count];
  }
  rows.count -= best.rows.count;
  return best;
}

void Handover::offer(int worker, const Stint& stint) {
  Slot& slot = slots_[worker];
  const std::lock_guard lock(slot.mutex);
  slot.stint = stint;
}

bool Handover::advance(int worker, int64_t strip_rows, Stint& stint) {
  Slot& slot = slots_[worker];
  const std::lock_guard lock(slot.mutex);
  const bool goes_on = slot.stint.advance(strip_rows);
  stint = slot.stint;
  slot.left.store(stint.left(), std::memory_order_relaxed);
  return goes_on;
}

std::optional<Stint> Handover::take(int64_t grain, int64_t overhead) {
  const auto left_of = [](const Slot& slot) { return slot.left.load(std::memory_order_relaxed); };
  Slot& slot = *std::ranges::max_element(slots_, {}, left_of);
  if (left_of(slot) <= overhead) return std::nullopt;
  const std::lock_guard lock(slot.mutex);
  std::optional<Stint> taken = slot.stint.split(grain, overhead);
  slot.left.store(slot.stint.left(), std::memory_order_relaxed);
  return taken;
}

}  // namespace onnxgrad::cpu
