// A reader that is an expression inlines the producer's code. For other readers, a copy of the
// producer's launch goes before the first of them, where it can often fuse with a kernel that loads
// the same operands.
#include "passes/fusion/recompute.hpp"

namespace onnxgrad::ir {
namespace {

constexpr size_t kSmallest = 256 << 10;  // In bytes. Less is not worth a second pass.

bool is_backward(const Launch& launch) { return launch.phase >= Phase::Backward; }

/// For each buffer, the launch that can recompute it, or null.
using Makers = std::vector<std::unique_ptr<Launch>>;

Makers find_makers(const Schedule& schedule) {
  std::vector<int> writers(schedule.buffers.size());
  std::vector<bool> kept(writers.size());
  for (const Launch& launch : schedule.launches) {
    launch.each_write([&](const View& view) { ++writers[view.buffer]; });
    if (is_backward(launch)) launch.each_read([&](const View& view) { kept[view.buffer] = true; });
  }
  Makers makers(writers.size());
  for (const Launch& launch : schedule.launches) {
    const Expression& code = launch.expression;
    if (launch.op != Op::Elementwise || is_backward(launch) || code.stores.size() != 1 ||
        !code.overflow_counts.empty())
      continue;
    const int buffer = code.stores[0].view.buffer;
    // An operand is cheap to keep if it is no temporary, is small, or is kept anyway.
    const auto is_at_hand = [&](const View& view) {
      const Buffer& source = schedule.buffers[view.buffer];
      return source.kind != Buffer::Temporary ||
             source.bytes * 16 <= schedule.buffers[buffer].bytes ||
             (kept[view.buffer] && !makers[view.buffer]);
    };
    if (kept[buffer] && writers[buffer] == 1 && !code.stores[0].reduces() &&
        schedule.buffers[buffer].bytes >= kSmallest &&
        std::ranges::all_of(code.loads, is_at_hand)) {
      makers[buffer] = std::make_unique<Launch>(launch);
    }
  }
  return makers;
}

void inline_makers(Expression& expression, const Makers& makers) {
  const auto is_made = [&](const View& view) {
    return makers[view.buffer] && makers[view.buffer]->expression.stores[0].view == view;
  };
  if (std::ranges::none_of(expression.loads, is_made)) return;
  expression.append(std::exchange(expression, {expression.size, {}, {}, {}, {}}), [&](View view) {
    if (!is_made(view)) return expression.load(std::move(view));
    const Expression& maker = makers[view.buffer]->expression;
    return expression.append_code(maker.code, maker.loads)[maker.stores[0].value];
  });
}

}  // namespace

void recompute_activations(Schedule& schedule) {
  const Makers makers = find_makers(schedule);
  std::vector<int> replacements(makers.size(), -1);
  std::vector<Launch> launches;
  launches.reserve(schedule.launches.size());
  for (Launch& launch : schedule.launches) {
    const auto redirect = [&](View& view) {
      if (!is_backward(launch) || !makers[view.buffer]) return;
      int& replacement = replacements[view.buffer];
      if (replacement < 0) {
        replacement = static_cast<int>(schedule.buffers.size());
        schedule.buffers.push_back(Buffer(schedule.buffers[view.buffer]));
        Launch& copy = launches.emplace_back(*makers[view.buffer]);
        copy.phase = Phase::Backward;
        copy.expression.stores[0].view.buffer = replacement;
      }
      view.buffer = replacement;
    };
    if (is_backward(launch)) inline_makers(launch.expression, makers);
    std::ranges::for_each(launch.inputs, redirect);
    std::ranges::for_each(launch.expression.loads, redirect);
    launches.push_back(std::move(launch));
  }
  schedule.launches = std::move(launches);
}

}  // namespace onnxgrad::ir
