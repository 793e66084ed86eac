// Inlining moves a producer's code down into its readers. Merging moves a launch (the guest) up
// into the expression of an earlier one (the host).
#include "passes/fusion/fuse.hpp"

#include <map>

#include "core/interrupt.hpp"
#include "passes/fusion/order.hpp"

namespace onnxgrad::ir {
namespace {

// Inlining keeps a value's operands alive until its reader runs, so these bound memory too.
constexpr size_t kMostInlined = 40;      // Instructions.
constexpr int kMostInlinedOperands = 4;  // Loads that are not broadcasts.
constexpr int kMostRecomputed = 20;      // Total cost_of a value that several readers recompute.
constexpr size_t kMostMerged = 96;       // Instructions of host and guest together.
constexpr int kFarthestMerge = 32;       // How many launches back to look for a host.

/// The relative cost of an instruction. Pow, trigonometric functions and the inverse hyperbolic
/// ones cost too much to be duplicated.
int cost_of(const Instruction& instruction) {
  if (instruction.kind != Instruction::Apply) return 0;
  if (instruction.op == ScalarOp::Pow ||
      (instruction.op >= ScalarOp::Sin && instruction.op <= ScalarOp::Acosh)) {
    return kMostRecomputed + 1;
  }
  const bool slow = info(instruction.op).types == ScalarOpInfo::Float;
  return slow || instruction.op == ScalarOp::Random ? 6 : 1;
}

/// How a buffer is used.
struct Usage {
  int writers = 0;
  int readers = 0;
  const Launch* writer = nullptr;
  const Launch* first_reader = nullptr;
  bool read_in_order = true;  // Only by expressions, each element at its own index.
};

std::vector<Usage> find_usage(const Schedule& schedule) {
  std::vector<Usage> usage(schedule.buffers.size());
  for (const Launch& launch : schedule.launches) {
    launch.each_write([&](const View& view) {
      ++usage[view.buffer].writers;
      usage[view.buffer].writer = &launch;
    });
    const bool takes_code = launch.op == Op::Elementwise && !schedule.writes_state(launch);
    launch.each_read([&](const View& view) {
      const bool whole = view.size() * size_of(view.dtype) == schedule.buffers[view.buffer].bytes;
      if (usage[view.buffer].readers++ == 0) usage[view.buffer].first_reader = &launch;
      if (!takes_code || !view.is_plain() || !whole) usage[view.buffer].read_in_order = false;
      for (const View& picks : view.picks) usage[picks.buffer].read_in_order = false;
    });
  }
  return usage;
}

/// Whether the expression is only a large transposing copy. It must stay unfused: alone it runs as
/// a blocked transpose, whereas within other code it would make strided scalar loads.
bool is_large_transposition(const Expression& expression, const Target& target) {
  return expression.code.size() == 1 && expression.loads.size() == 1 &&
         target.needs_transposing(expression.loads[0]);
}

bool should_inline(const Schedule& schedule, const Expression& expression,
                   const std::vector<Usage>& all, const Target& target) {
  if (expression.stores.empty() || is_large_transposition(expression, target)) return false;
  const Store& store = expression.stores[0];
  const Usage& usage = all[store.view.buffer];
  // Its overflow counts move to its first reader, which must run before the counts are read.
  for (const OverflowCount& overflow_count : expression.overflow_counts) {
    if (usage.readers == 0 || usage.first_reader >= all[overflow_count.view.buffer].first_reader)
      return false;
  }
  if (schedule.buffers[store.view.buffer].kind != Buffer::Temporary || store.reduces() ||
      !store.view.is_plain() || usage.writers != 1 || !usage.read_in_order) {
    return false;
  }
  int operands = 0;
  size_t bytes = 0;
  for (const View& view : expression.loads) {
    if (view.repeats() || view.buffer == kIotaBuffer) continue;
    ++operands;
    bytes += size_of(view.dtype);
  }
  if (expression.code.size() > kMostInlined) return false;
  if (usage.readers == 1) return operands <= kMostInlinedOperands;
  int cost = 0;
  for (const Instruction& instruction : expression.code) cost += cost_of(instruction);
  return cost <= kMostRecomputed && bytes <= size_of(store.view.dtype);
}

/// Whether the store reduces C[M, N] over M, to one value per column. That is the only reduction
/// that an epilogue can split among threads without races.
bool reduces_columns(const View& view, const Launch& host) {
  const View& product = host.product;
  return (host.op != Op::MatMul || product.shape.size() == 2) && view.shape.size() == 2 &&
         view.shape[1] == product.shape.back() && view.strides == Strides{0, 1};
}

/// Whether `guest` can run inside `host` index by index, and gains from it.
bool can_merge(const Launch& host, const Launch& guest, const Target& target) {
  const Expression& code = guest.expression;
  if (host.expression.size != code.size || is_large_transposition(host.expression, target) ||
      host.expression.code.size() + code.code.size() > kMostMerged) {
    return false;
  }
  bool legal = true;
  bool gains = false;
  for (const View& load : code.loads) {
    gains = gains || (!load.repeats() && contains(host.expression.loads, load));
    for (const View& picks : load.picks) {
      host.each_write([&](const View& view) { legal = legal && view.buffer != picks.buffer; });
    }
    for (const View& output : host.outputs) legal = legal && output.buffer != load.buffer;
    for (const OverflowCount& overflow_count : host.expression.overflow_counts)
      legal = legal && overflow_count.view.buffer != load.buffer;
    for (const Store& store : host.expression.stores) {
      if (store.view.buffer != load.buffer) continue;
      legal = legal && !store.reduces() && store.view == load;
      gains = true;
    }
  }
  if (code.stores.empty()) return legal && gains;
  const Store& store = code.stores[0];
  // Hoisting backward work into the forward pass would keep its result alive through the rest of
  // it.
  if (host.phase == Phase::Forward && guest.phase == Phase::Backward && !store.reduces())
    return false;
  const auto apart = [&](const View& view) { legal = legal && view.buffer != store.view.buffer; };
  host.each_write(apart);
  std::ranges::for_each(host.inputs, apart);
  std::ranges::for_each(host.prologue.loads, apart);
  for (const View& load : host.expression.loads) {
    if (load != store.view) apart(load);
  }
  return legal && gains &&
         (!store.reduces() || host.op == Op::Elementwise || reduces_columns(store.view, host));
}

/// The position of an earlier launch that `guest` can join, or -1.
int find_host(const std::vector<Launch>& launches, const Hazards& hazards, const Launch& guest,
              const Target& target) {
  if (guest.op != Op::Elementwise || guest.expression.stores.size() > 1) return -1;
  const auto count = static_cast<int>(launches.size());
  int earliest = std::max(count - kFarthestMerge, 0);
  for (const int position : hazards.before(guest)) earliest = std::max(earliest, position);
  for (int position = earliest; position < count; ++position) {
    if (can_merge(launches[position], guest, target)) return position;
  }
  return -1;
}

void merge_once(Schedule& schedule, const Target& target) {
  Hazards hazards(schedule);
  std::vector<Launch> kept;
  kept.reserve(schedule.launches.size());
  for (Launch& launch : schedule.launches) {
    poll_interrupt();
    const int position = find_host(kept, hazards, launch, target);
    hazards.record(launch, position < 0 ? static_cast<int>(kept.size()) : position);
    if (position < 0) {
      kept.push_back(std::move(launch));
      continue;
    }
    Expression& host = kept[position].expression;
    host.append(std::move(launch.expression), [&](View view) {
      const auto stored = std::ranges::find(host.stores, view, &Store::view);
      return stored == host.stores.end() ? host.load(std::move(view)) : stored->value;
    });
  }
  schedule.launches = std::move(kept);
}

}  // namespace

void attach_overflow_counts(Schedule& schedule) {
  const std::vector<Usage> usage = find_usage(schedule);
  for (Launch& launch : schedule.launches) {
    Expression& own = launch.expression;
    if (own.overflow_counts.empty() || !own.stores.empty() ||
        usage[own.loads[0].buffer].writers != 1)
      continue;
    Expression& maker =
        schedule.launches[usage[own.loads[0].buffer].writer - schedule.launches.data()].expression;
    if (maker.stores.empty() || maker.stores[0].reduces() || maker.stores[0].view != own.loads[0])
      continue;
    maker.append_overflow_counts(std::exchange(own.overflow_counts, {}), {maker.stores[0].value});
  }
  std::erase_if(schedule.launches, [](const Launch& launch) {
    return launch.op == Op::Elementwise && launch.expression.stores.empty() &&
           launch.expression.overflow_counts.empty();
  });
}

void inline_gathers(Schedule& schedule) {
  constexpr int64_t kShortestRow = 32;
  const std::vector<Usage> usage = find_usage(schedule);
  std::map<int, View> picked;  // The indexed load that replaces each Gather's output buffer.
  for (Launch& launch : schedule.launches) {
    for (View& load : launch.expression.loads) {
      if (const auto found = picked.find(load.buffer); found != picked.end()) load = found->second;
    }
    if (launch.op != Op::Gather || std::get<Along>(launch.attributes).axis != 0) continue;
    const View &table = launch.inputs[0], &indices = launch.inputs[1];
    const int64_t width = element_count(std::span(table.shape).subspan(1));
    if (width < kShortestRow || !usage[launch.outputs[0].buffer].read_in_order) continue;
    picked[launch.outputs[0].buffer] = {
        table.buffer, table.offset,     table.dtype, {indices.size(), width},
        {width, 1},   DType::Undefined, {indices},   table.shape[0]};
  }
  std::erase_if(schedule.launches, [&](const Launch& launch) {
    return launch.op == Op::Gather && picked.contains(launch.outputs[0].buffer);
  });
}

void inline_values(Schedule& schedule, const Target& target) {
  const std::vector<Usage> usage = find_usage(schedule);
  std::vector<Expression> inlined(schedule.buffers.size());
  std::vector<int> uses(inlined.size());
  std::vector<Launch> kept;
  for (Launch& launch : schedule.launches) {
    if (launch.op == Op::Elementwise) {
      Expression whole{launch.expression.size, {}, {}, {}, {}};
      whole.append(std::move(launch.expression), [&](View view) {
        Expression& maker = inlined[view.buffer];
        if (maker.stores.empty()) return whole.load(std::move(view));
        const bool is_last = ++uses[view.buffer] == usage[view.buffer].readers;
        const std::vector<int> numbers =
            whole.append_code(maker.code, is_last ? std::move(maker.loads) : maker.loads);
        whole.append_overflow_counts(std::exchange(maker.overflow_counts, {}), numbers);
        const int value = numbers[maker.stores[0].value];
        if (is_last) maker = {};
        return value;
      });
      if (should_inline(schedule, whole, usage, target)) {
        const int buffer = whole.stores[0].view.buffer;
        inlined[buffer] = std::move(whole);
        continue;
      }
      launch.expression = std::move(whole);
    }
    kept.push_back(std::move(launch));
  }
  schedule.launches = std::move(kept);
}

void merge_launches(Schedule& schedule, const Target& target) {
  // Two rounds, since a host may acquire a guest's operands only after that guest was considered.
  merge_once(schedule, target);
  merge_once(schedule, target);
}

void drop_unread_stores(Schedule& schedule) {
  const std::vector<Usage> usage = find_usage(schedule);
  for (Launch& launch : schedule.launches) {
    std::erase_if(launch.expression.stores, [&](const Store& store) {
      const int buffer = store.view.buffer;
      return schedule.buffers[buffer].kind == Buffer::Temporary && usage[buffer].readers == 0;
    });
  }
}

}  // namespace onnxgrad::ir
