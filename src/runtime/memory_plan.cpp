// Liveness analysis and in-place reuse, followed by greedy-by-size offset assignment.
#include "runtime/memory_plan.hpp"

#include <numeric>

#include "core/platform/memory.hpp"

namespace onnxgrad {
namespace {

using ir::Launch;
using ir::Op;
using ir::View;

/// Memory that is held from one launch to another, both included.
struct Lifetime {
  size_t bytes;
  int first, last;
  size_t offset = 0;
};

bool same_walk(const View& a, const View& b) {
  return a.offset == b.offset && size_of(a.dtype) == size_of(b.dtype) && a.shape == b.shape &&
         a.strides == b.strides;
}

/// Whether the launch reads `operand` only in lockstep with writing `result`, so that the two can
/// share memory.
bool reads_in_lockstep(const Launch& launch, const View& operand, const View& result) {
  int reads = 0;
  launch.each_read([&](const View& view) { reads += view.buffer == operand.buffer ? 1 : 0; });
  if (reads != 1 || !same_walk(operand, result)) return false;
  if (contains(launch.expression.loads, operand)) {
    return result.is_plain() && !contains(launch.outputs, result);
  }
  const bool by_rows = launch.op == Op::Softmax || launch.op == Op::LogSoftmax ||
                       launch.op == Op::Recurrence || launch.op == Op::RecurrenceGrad;
  return by_rows && &operand == launch.inputs.data();
}

/// Extends lifetimes to delay reuse. At any launch, the blocks that are held past their real end
/// total at most `slack` bytes.
void linger(std::vector<Lifetime>& lifetimes, int launch_count, size_t slack) {
  std::vector<size_t> freed(launch_count + 1);  // Before each launch.
  for (const Lifetime& lifetime : lifetimes) freed[lifetime.last + 1] += lifetime.bytes;
  std::partial_sum(freed.begin(), freed.end(), freed.begin());
  for (Lifetime& lifetime : lifetimes) {
    const auto beyond = std::ranges::upper_bound(freed, freed[lifetime.last] + slack);
    lifetime.last = static_cast<int>(beyond - freed.begin()) - 1;
  }
}

/// From the largest block down, gives each the lowest offset that is free throughout its lifetime.
/// Returns the total size.
size_t place(std::vector<Lifetime>& lifetimes) {
  std::vector<Lifetime*> waiting;
  for (Lifetime& lifetime : lifetimes) waiting.push_back(&lifetime);
  std::ranges::stable_sort(waiting, std::greater<>(), &Lifetime::bytes);
  std::vector<Lifetime> placed;  // By offset.
  size_t total = 0;
  for (Lifetime* lifetime : waiting) {
    if (lifetime->bytes == 0) break;
    for (const Lifetime& other : placed) {
      if (other.offset >= lifetime->offset + lifetime->bytes) break;
      if (other.first <= lifetime->last && lifetime->first <= other.last) {
        lifetime->offset = std::max(lifetime->offset, other.offset + other.bytes);
      }
    }
    placed.insert(std::ranges::upper_bound(placed, lifetime->offset, {}, &Lifetime::offset),
                  *lifetime);
    total = std::max(total, lifetime->offset + lifetime->bytes);
  }
  return total;
}

}  // namespace

MemoryPlan plan_memory(const ir::Schedule& schedule, const std::vector<size_t>& scratch_bytes,
                       bool in_place, size_t slack) {
  const auto launch_count = static_cast<int>(schedule.launches.size());
  std::vector<int> last_use(schedule.buffers.size());
  std::vector<Lifetime> lifetimes;
  for (int index = 0; index < launch_count; ++index) {
    const auto use = [&](const View& view) { last_use[view.buffer] = index; };
    schedule.launches[index].each_read(use);
    schedule.launches[index].each_write(use);
    lifetimes.push_back({aligned(scratch_bytes[index]), index, index});
  }

  std::vector<int> lifetime_of(schedule.buffers.size(), -1);
  for (int index = 0; index < launch_count; ++index) {
    const Launch& launch = schedule.launches[index];
    launch.each_write([&](const View& result) {
      const ir::Buffer& buffer = schedule.buffers[result.buffer];
      int& lifetime = lifetime_of[result.buffer];
      if (buffer.kind != ir::Buffer::Temporary || lifetime >= 0) return;
      launch.each_read([&](const View& operand) {
        const int dying = lifetime_of[operand.buffer];
        if (in_place && lifetime < 0 && dying >= 0 && last_use[operand.buffer] == index &&
            schedule.buffers[operand.buffer].bytes == buffer.bytes &&
            reads_in_lockstep(launch, operand, result)) {
          lifetime = dying;
          last_use[operand.buffer] = -1;  // It can be taken over only once.
        }
      });
      if (lifetime < 0) {
        lifetime = static_cast<int>(lifetimes.size());
        lifetimes.push_back({aligned(buffer.bytes), index, index});
      }
      lifetimes[lifetime].last = last_use[result.buffer];
    });
  }

  MemoryPlan plan;
  plan.held.resize(launch_count + 1);
  for (const Lifetime& lifetime : lifetimes) {
    plan.held[lifetime.first] += lifetime.bytes;
    plan.held[std::max(lifetime.first, lifetime.last) + 1] -= lifetime.bytes;
  }
  std::partial_sum(plan.held.begin(), plan.held.end(), plan.held.begin());
  plan.held.pop_back();
  if (slack > 0 && launch_count > 0)
    linger(lifetimes, launch_count, std::clamp(std::ranges::max(plan.held), slack / 16, slack));
  plan.bytes = place(lifetimes);
  for (int index = 0; index < launch_count; ++index)
    plan.scratch.push_back(lifetimes[index].offset);
  for (int buffer = 0; buffer < std::ssize(lifetime_of); ++buffer) {
    if (lifetime_of[buffer] >= 0)
      plan.buffers.emplace_back(buffer, lifetimes[lifetime_of[buffer]].offset);
  }
  return plan;
}

}  // namespace onnxgrad
