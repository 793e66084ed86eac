// Coalescing of views, and building of expressions with common subexpression elimination.
#include "passes/schedule/schedule.hpp"

namespace onnxgrad::ir {
namespace {

template <class T>
int find_or_add(std::vector<T>& items, T item) {
  const auto index = static_cast<int>(std::ranges::find(items, item) - items.begin());
  if (index == std::ssize(items)) items.push_back(std::move(item));
  return index;
}

}  // namespace

int64_t View::distinct_size() const {
  int64_t count = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) count *= strides[axis] != 0 ? shape[axis] : 1;
  return count;
}

View coalesced(const View& view, const Axes& order) {
  View result{view.buffer, view.offset, view.dtype, {}, {}};
  for (const int axis : order) {
    const int64_t size = view.shape[axis];
    if (size == 1) continue;
    if (!result.shape.empty() && result.strides.back() == view.strides[axis] * size) {
      result.shape.back() *= size;
      result.strides.back() = view.strides[axis];
    } else {
      result.shape.push_back(size);
      result.strides.push_back(view.strides[axis]);
    }
  }
  if (result.shape.empty()) result.shape = result.strides = {1};
  return result;
}

int Expression::load(View view) {
  const DType dtype = view.dtype;
  const int index = find_or_add(loads, std::move(view));
  return add({Instruction::Load, dtype, ScalarOp::Cast, {index, -1, -1}});
}

int Expression::add(const Instruction& instruction) { return find_or_add(code, instruction); }

std::vector<int> Expression::append_code(std::span<const Instruction> source,
                                         std::vector<View> views, const Loader& loader) {
  std::vector<int> numbers;
  numbers.reserve(source.size());
  code.reserve(std::bit_ceil(code.size() + source.size()));
  loads.reserve(std::bit_ceil(loads.size() + views.size()));
  for (Instruction instruction : source) {
    if (instruction.kind == Instruction::Load) {
      View view = std::move(views[instruction.operands[0]]);  // No other instruction loads it.
      numbers.push_back(loader ? loader(std::move(view)) : load(std::move(view)));
      continue;
    }
    for (int& operand : instruction.operands) operand = operand < 0 ? -1 : numbers[operand];
    numbers.push_back(add(instruction));
  }
  return numbers;
}

void Expression::append_overflow_counts(std::vector<OverflowCount> more,
                                        const std::vector<int>& numbers) {
  for (OverflowCount& overflow_count : more) {
    overflow_count.value = numbers[overflow_count.value];
    overflow_counts.push_back(std::move(overflow_count));
  }
}

void Expression::append(Expression source, const Loader& loader) {
  const std::vector<int> numbers = append_code(source.code, std::move(source.loads), loader);
  for (Store& store : source.stores) {
    store.value = numbers[store.value];
    stores.push_back(std::move(store));
  }
  append_overflow_counts(std::move(source.overflow_counts), numbers);
}

bool Expression::only_stores_product() const {
  return code.size() == 1 && stores.size() == 1 && overflow_counts.empty() &&
         !stores[0].reduces() && stores[0].view.is_plain();
}

bool Schedule::writes_state(const Launch& launch) const {
  return launch.op == Op::Send ||
         std::ranges::any_of(launch.expression.stores, [&](const Store& store) {
           return buffers[store.view.buffer].kind == Buffer::State;
         });
}

}  // namespace onnxgrad::ir
