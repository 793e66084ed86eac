// Simulates the schedule with a memory budget. When memory is full, it greedily evicts the buffer
// with the lowest
//   cost of recomputing / (bytes * launches until its next use),
// and it emits the launches that recompute an evicted buffer when a later launch reads it.
#include "passes/rematerialize.hpp"

#include <algorithm>
#include <limits>

#include "passes/schedule/work.hpp"

namespace onnxgrad::ir {
namespace {

constexpr int kNever = std::numeric_limits<int>::max();
/// A buffer is always kept if it is this many times smaller than the largest, and this small.
constexpr size_t kNegligible = 64, kLargestNegligible = 256 << 10;

/// A rough cost in FLOPs: a byte of traffic counts as 8, and each launch adds a fixed overhead.
double cost_of(const Launch& launch) { return flops_of(launch) + 8 * bytes_of(launch) + 1000; }

/// A copy of `launch` with only the non-reducing stores whose buffers `keeps` accepts, and without
/// the code that is then dead.
template <class Keeps>
Launch with_only_stores(const Launch& launch, const Keeps& keeps) {
  const Expression& old = launch.expression;
  Launch result = launch;
  Expression& code = result.expression = {old.size, {}, {}, {}, {}};
  std::vector<bool> needed(old.code.size());
  for (const Store& store : old.stores) {
    if (store.reduces() || !keeps(store.view.buffer)) continue;
    code.stores.push_back(store);
    needed[store.value] = true;
  }
  for (size_t i = needed.size(); i-- > 0;) {
    for (const int operand : old.code[i].operands) {
      if (needed[i] && old.code[i].kind == Instruction::Apply && operand >= 0)
        needed[operand] = true;
    }
  }
  std::vector<int> made(needed.size(), -1), seen = made;
  for (int i = 0; i < std::ssize(needed); ++i) {
    if (!needed[i]) continue;
    Instruction instruction = old.code[i];
    if (instruction.kind == Instruction::Load) {
      seen[i] = made[i] = code.load(old.loads[instruction.operands[0]]);
      continue;
    }
    for (int& operand : instruction.operands) operand = operand < 0 ? -1 : seen[operand];
    seen[i] = made[i] = code.add(instruction);
    // Storing a bf16/fp16 value also rounds it for the code that follows. If the store is removed,
    // a Cast must do that rounding.
    const auto rounded_it = [&](const Store& store) {
      return store.value == i && !store.reduces() && !keeps(store.view.buffer) &&
             store.view.dtype == instruction.dtype;
    };
    if (is_narrow(instruction.dtype) && std::ranges::any_of(old.stores, rounded_it))
      seen[i] =
          code.add({Instruction::Apply, instruction.dtype, ScalarOp::Cast, {made[i], -1, -1}});
  }
  for (Store& store : code.stores) store.value = made[store.value];
  return result;
}

/// How one buffer is used, and how to recompute it.
struct BufferInfo {
  size_t bytes = 0;                // 0 if it is never evicted: small, or not a temporary.
  std::vector<int> writers, uses;  // Launch indices. A write counts as a use.
  std::vector<Launch> recipe;      // The writers, cut down to this buffer.
  std::vector<int> sources,
      users;  // The buffers that the recipe reads, and those whose recipes read it.
  double cost = 0;
  int latest = -1;  // The last launch before which it can be recomputed, or -1 if it never can.

  int last_use() const { return uses.empty() ? -1 : uses.back(); }
};

/// Works out how `buffer` can be recomputed, and until when: not after an optimizer update has
/// overwritten a weight that it depends on. `overwritten` holds the first launch that writes each
/// state buffer.
void find_recipe(const Schedule& schedule, const std::vector<int>& overwritten, int buffer,
                 std::vector<BufferInfo>& all) {
  BufferInfo& own = all[buffer];
  int latest = kNever;
  for (const int writer : own.writers) {
    const Launch& launch = schedule.launches[writer];
    const Launch& cut =
        own.recipe.emplace_back(with_only_stores(launch, [&](int each) { return each == buffer; }));
    // Reductions are not recomputed, since their order of summation could differ.
    const bool is_plain = !cut.expression.stores.empty() ||
                          (launch.expression.stores.empty() && !launch.outputs.empty());
    if (launch.phase >= Phase::Backward || launch.op == Op::HostCall || !is_plain) return;
    own.cost += cost_of(cut);
    cut.each_read([&](const View& view) {
      BufferInfo& source = all[view.buffer];
      latest = std::min(latest, overwritten[view.buffer]);
      if (source.bytes == 0 || view.buffer == buffer || contains(own.sources, view.buffer)) return;
      latest = std::min(latest, std::max(source.last_use(), source.latest));
      own.sources.push_back(view.buffer);
      source.users.push_back(buffer);
    });
  }
  own.latest = latest;
}

std::vector<BufferInfo> find_facts(const Schedule& schedule) {
  std::vector<BufferInfo> all(schedule.buffers.size());
  const size_t largest = std::ranges::max(schedule.buffers, {}, &Buffer::bytes).bytes;
  std::vector<int> overwritten(all.size(), kNever);
  for (int index = 0; index < std::ssize(schedule.launches); ++index) {
    const auto use = [&](const View& view) {
      const size_t bytes = schedule.buffers[view.buffer].bytes;
      all[view.buffer].bytes =
          bytes > std::min(largest / kNegligible, kLargestNegligible) ? bytes : 0;
      all[view.buffer].uses.push_back(index);
    };
    schedule.launches[index].each_read(use);
    schedule.launches[index].each_write([&](const View& view) {
      use(view);
      if (!contains(all[view.buffer].writers, index)) all[view.buffer].writers.push_back(index);
      if (schedule.buffers[view.buffer].kind == Buffer::State)
        overwritten[view.buffer] = std::min(overwritten[view.buffer], index);
    });
  }
  for (int index = 0; index < std::ssize(schedule.launches); ++index) {
    schedule.launches[index].each_write([&](const View& view) {
      const BufferInfo& own = all[view.buffer];
      if (own.bytes != 0 && own.writers.back() == index && own.recipe.empty())
        find_recipe(schedule, overwritten, view.buffer, all);
    });
  }
  return all;
}

/// The simulation. It builds `result`, and gives up once `spare_work` is negative.
class Rematerializer {
 public:
  Rematerializer(const Schedule& schedule, size_t budget, double most_work)
      : result{schedule.buffers, {}, schedule.inputs, schedule.outputs},
        facts_(find_facts(schedule)),
        budget_(budget),
        places_(facts_.size()),
        locks_(facts_.size()),
        seen_(facts_.size()) {
    for (size_t buffer = 0; buffer < facts_.size(); ++buffer)
      places_[buffer] = facts_[buffer].bytes == 0 ? static_cast<int>(buffer) : -1;
    for (const Launch& launch : schedule.launches) spare_work += (most_work - 1) * cost_of(launch);
    for (; now_ < std::ssize(schedule.launches) && spare_work >= 0; ++now_) {
      emit(schedule.launches[now_]);
      for (const int buffer : std::vector(held_)) {
        if (next_use(buffer, now_ + 1) == kNever) drop(buffer);
      }
    }
  }

  Schedule result;
  double spare_work = 0;

 private:
  int next_use(int buffer, int from) const {
    const std::vector<int>& uses = facts_[buffer].uses;
    const auto found = std::lower_bound(uses.begin(), uses.end(), from);
    return found == uses.end() ? kNever : *found;
  }

  void drop(int buffer) {
    places_[buffer] = -1;
    used_ -= facts_[buffer].bytes;
    std::erase(held_, buffer);
  }

  /// The indirect cost of evicting `buffer`, followed transitively. Along `sources`, it is that of
  /// recomputing the inputs that will be gone at `time`. Along `users`, it is that of the evicted
  /// buffers that are computed from this one.
  double neighbours_cost(int buffer, int time, std::vector<int> BufferInfo::*direction) {
    double cost = 0;
    for (const int other : facts_[buffer].*direction) {
      const BufferInfo& facts = facts_[other];
      const bool is_gone = direction == &BufferInfo::sources
                               ? places_[other] < 0 || facts.last_use() < time
                               : places_[other] < 0 && facts.writers.back() < now_;
      if (is_gone && std::exchange(seen_[other], visit_) != visit_)
        cost += facts.cost + neighbours_cost(other, time, direction);
    }
    return cost;
  }

  /// Evicts buffers until `bytes` more fit the budget, or until none can be evicted.
  void make_room(size_t bytes) {
    while (used_ + bytes > budget_) {
      int chosen = -1;
      double lowest = std::numeric_limits<double>::infinity();
      for (const int buffer : held_) {
        const BufferInfo& facts = facts_[buffer];
        const int next = next_use(buffer, now_);
        if (locks_[buffer] > 0 ||
            (next != kNever && (next > facts.latest || facts.writers.back() >= now_)))
          continue;
        ++visit_;
        const double cost = next == kNever
                                ? 0
                                : facts.cost + neighbours_cost(buffer, next, &BufferInfo::sources) +
                                      neighbours_cost(buffer, next, &BufferInfo::users);
        if (const double price = cost / static_cast<double>(facts.bytes) / (1.0 + next - now_);
            price < lowest) {
          lowest = price;
          chosen = buffer;
        }
      }
      if (chosen < 0) return;
      drop(chosen);
    }
  }

  int new_place(int buffer) {
    result.buffers.push_back(Buffer(result.buffers[buffer]));
    return static_cast<int>(result.buffers.size()) - 1;
  }

  void make_again(int buffer) {
    for (Launch launch : facts_[buffer].recipe) {
      launch.phase = Phase::Backward;
      if ((spare_work -= cost_of(launch)) >= 0) emit(std::move(launch), buffer);
    }
  }

  /// Appends `launch` to the result, after recomputing its evicted inputs. If it is itself a
  /// recomputation, only the buffer `wanted` is kept of its results.
  void emit(Launch launch, int wanted = -1) {
    std::vector<int> locked;
    const auto lock = [&](const View& view) { ++locks_[locked.emplace_back(view.buffer)]; };
    // Lock each missing input before recomputing it. A locked buffer is never evicted.
    launch.each_read([&](const View& view) {
      if (places_[view.buffer] >= 0) return;
      lock(view);
      make_again(view.buffer);
    });
    launch.each_read(lock);
    launch.each_read([&](const View& view) {
      if (places_[view.buffer] < 0) make_again(view.buffer);
    });
    launch.each_write(lock);
    launch.each_write([&](const View& view) {
      if (places_[view.buffer] >= 0 || (wanted >= 0 && view.buffer != wanted)) return;
      make_room(facts_[view.buffer].bytes);
      used_ += facts_[view.buffer].bytes;
      places_[held_.emplace_back(view.buffer)] = new_place(view.buffer);
    });
    for (View& view : launch.outputs)
      view.buffer =
          wanted < 0 || view.buffer == wanted ? places_[view.buffer] : new_place(view.buffer);
    const auto move = [&](View& view) { view.buffer = places_[view.buffer]; };
    launch.each_read(move);
    for (Store& store : launch.expression.stores) move(store.view);
    for (OverflowCount& overflow_count : launch.expression.overflow_counts)
      move(overflow_count.view);
    result.launches.push_back(std::move(launch));
    for (const int buffer : locked) --locks_[buffer];
  }

  std::vector<BufferInfo> facts_;
  size_t budget_, used_ = 0;
  int now_ = 0, visit_ = 0;
  std::vector<int> places_;  // For each original buffer, its current one in `result`, or -1.
  // Each buffer's lock count and the last `visit_` that reached it, and the resident buffers.
  std::vector<int> locks_, seen_, held_;
};

/// Removes the stores of values that were evicted before any launch read them.
void drop_needless_stores(Schedule& schedule) {
  std::vector<bool> is_read(schedule.buffers.size());
  for (auto launch = schedule.launches.rbegin(); launch != schedule.launches.rend(); ++launch) {
    const auto matters = [&](int buffer) {
      return is_read[buffer] || schedule.buffers[buffer].kind != Buffer::Temporary;
    };
    const Expression& code = launch->expression;
    if (code.overflow_counts.empty() && std::ranges::none_of(code.stores, &Store::reduces) &&
        std::ranges::any_of(code.stores,
                            [&](const Store& store) { return matters(store.view.buffer); })) {
      *launch = with_only_stores(*launch, matters);
    }
    launch->each_read([&](const View& view) { is_read[view.buffer] = true; });
  }
}

}  // namespace

std::optional<Schedule> rematerialize(const Schedule& schedule, size_t budget, double most_work) {
  Rematerializer walk(schedule, budget, most_work);
  if (walk.spare_work < 0) return std::nullopt;
  drop_needless_stores(walk.result);
  return std::move(walk.result);
}

}  // namespace onnxgrad::ir
