// One walk over the launches, which tracks the buffers that have been written so far.
#include "passes/schedule/verify.hpp"

#include "core/fail.hpp"
#include "passes/schedule/printer.hpp"

namespace onnxgrad::ir {
namespace {

/// The lowest and the highest element offset that such strides reach from 0.
std::pair<int64_t, int64_t> reach_of(const Shape& shape, const Strides& strides) {
  int64_t lowest = 0, highest = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis)
    (strides[axis] < 0 ? lowest : highest) += (shape[axis] - 1) * strides[axis];
  return {lowest, highest};
}

void verify_view(const View& view, const Schedule& schedule) {
  if (view.buffer < 0 || view.buffer >= std::ssize(schedule.buffers))
    fail("there is no buffer {}", view.buffer);
  if (view.shape.size() != view.strides.size()) fail("a view has another rank than its strides");
  if (view.buffer == kIotaBuffer || view.size() == 0) return;
  Shape shape = view.shape;
  if (!view.picks.empty()) shape[0] = view.table_rows;
  const auto [lowest, highest] = reach_of(shape, view.strides);
  const Buffer& buffer = schedule.buffers[view.buffer];
  const int64_t size =
      buffer.kind == Buffer::Input    ? element_count(schedule.inputs[buffer.slot].shape)
      : buffer.kind == Buffer::Output ? element_count(schedule.outputs[buffer.slot].shape)
                                      : static_cast<int64_t>(buffer.bytes / size_of(view.dtype));
  const auto [first, last] = buffer.tensor.defined()
                                 ? reach_of(buffer.tensor.shape(), buffer.tensor.strides())
                                 : reach_of({size}, {1});
  if (view.offset + lowest < first || view.offset + highest > last)
    fail("a view of buffer {} reaches from element {} to {}, but that has {} to {}", view.buffer,
         view.offset + lowest, view.offset + highest, first, last);
}

void verify_expression(const Expression& expression, bool has_product) {
  const auto require_value = [](int value, size_t end) {
    if (value < 0 || value >= static_cast<int>(end))
      fail("${} is used before it is computed", value);
  };
  const auto require_size = [&](const View& view) {
    if (view.size() != expression.size)
      fail("a view has {} elements, but its expression {}", view.size(), expression.size);
  };
  for (size_t index = 0; index < expression.code.size(); ++index) {
    const auto& [kind, dtype, op, operands] = expression.code[index];
    if (kind == Instruction::Product && !has_product)
      fail("it has no result for ${} to take", index);
    if (kind == Instruction::Load) require_size(expression.loads.at(operands[0]));
    for (int i = 0; kind == Instruction::Apply && i < info(op).operands; ++i)
      require_value(operands[i], index);
  }
  for (const Store& store : expression.stores) {
    require_value(store.value, expression.code.size());
    require_size(store.view);
  }
  for (const OverflowCount& count : expression.overflow_counts)
    require_value(count.value, expression.code.size());
}

}  // namespace

void verify(const Schedule& schedule) {
  std::vector<bool> written(schedule.buffers.size());
  bool has_committed = false;
  for (size_t index = 0; index < schedule.launches.size(); ++index) {
    const Launch& launch = schedule.launches[index];
    try {
      verify_expression(launch.prologue, false);
      verify_expression(launch.expression, launch.op != Op::Elementwise);
      launch.each_read([&](const View& view) {
        verify_view(view, schedule);
        if (schedule.buffers[view.buffer].kind == Buffer::Temporary && !written[view.buffer] &&
            view.size() > 0)
          fail("it reads buffer {} before anything has written that", view.buffer);
      });
      launch.each_write([&](const View& view) {
        verify_view(view, schedule);
        const Buffer::Kind kind = schedule.buffers[view.buffer].kind;
        if (kind == Buffer::Input || kind == Buffer::Constant)
          fail("it writes buffer {}, which is only to be read", view.buffer);
        written[view.buffer] = true;
      });
      if (has_committed && launch.can_fail()) fail("it can fail, but state has been written");
      has_committed = has_committed || schedule.writes_state(launch);
    } catch (const Error& error) {
      fail("internal error: launch {}, {}: {}", index, summary_of(launch), error.what());
    }
  }
  for (size_t index = 0; index < written.size(); ++index) {
    const Buffer& buffer = schedule.buffers[index];
    if (buffer.kind == Buffer::Output && !written[index] &&
        element_count(schedule.outputs[buffer.slot].shape) > 0)
      fail("internal error: no launch writes output {}", buffer.slot);
  }
}

}  // namespace onnxgrad::ir
