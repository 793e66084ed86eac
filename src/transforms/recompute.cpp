// An expression computes the value itself. For other readers, a copy of the step goes ahead of the
// first, where it can often join a kernel that loads the same operands.
#include "transforms/recompute.hpp"

namespace onnxgrad::ir {
namespace {

constexpr size_t kSmallest = 256 << 10;  // In bytes. Less is not worth a second pass.

bool is_backward(const Step& step) { return step.phase >= Phase::Backward; }

/// For each buffer, the step that can make it again, if any.
using Makers = std::vector<std::unique_ptr<Step>>;

Makers find_makers(const Schedule& schedule) {
  std::vector<int> writers(schedule.buffers.size());
  std::vector<bool> kept(writers.size());
  for (const Step& step : schedule.steps) {
    step.each_write([&](const View& view) { ++writers[view.buffer]; });
    if (is_backward(step)) step.each_read([&](const View& view) { kept[view.buffer] = true; });
  }
  Makers makers(writers.size());
  for (const Step& step : schedule.steps) {
    const Expression& code = step.expression;
    if (step.op != Op::Elementwise || is_backward(step) || code.stores.size() != 1 ||
        !code.tallies.empty())
      continue;
    const int buffer = code.stores[0].view.buffer;
    const auto is_at_hand = [&](const View& view) {
      const Buffer& source = schedule.buffers[view.buffer];
      return source.kind != Buffer::Temporary ||
             source.bytes * 16 <= schedule.buffers[buffer].bytes ||
             (kept[view.buffer] && !makers[view.buffer]);
    };
    if (kept[buffer] && writers[buffer] == 1 && !code.stores[0].reduces() &&
        schedule.buffers[buffer].bytes >= kSmallest &&
        std::ranges::all_of(code.loads, is_at_hand)) {
      makers[buffer] = std::make_unique<Step>(step);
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
  std::vector<Step> steps;
  steps.reserve(schedule.steps.size());
  for (Step& step : schedule.steps) {
    const auto redirect = [&](View& view) {
      if (!is_backward(step) || !makers[view.buffer]) return;
      int& replacement = replacements[view.buffer];
      if (replacement < 0) {
        replacement = static_cast<int>(schedule.buffers.size());
        schedule.buffers.push_back(Buffer(schedule.buffers[view.buffer]));
        Step& copy = steps.emplace_back(*makers[view.buffer]);
        copy.phase = Phase::Backward;
        copy.expression.stores[0].view.buffer = replacement;
      }
      view.buffer = replacement;
    };
    if (is_backward(step)) inline_makers(step.expression, makers);
    std::ranges::for_each(step.inputs, redirect);
    std::ranges::for_each(step.expression.loads, redirect);
    steps.push_back(std::move(step));
  }
  schedule.steps = std::move(steps);
}

}  // namespace onnxgrad::ir
