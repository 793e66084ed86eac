// Lowers each instruction and store of an expression to Operations, in one pass.
#include "cpu/expression/operations.hpp"

namespace onnxgrad::cpu {
namespace {

using ir::Instruction;
using ir::ScalarOp;

class Selector : public Selection {
 public:
  explicit Selector(const KernelSpec& spec)
      : simd_(spec.simd), expression_(spec.launch.expression) {
    for (const Instruction& instruction : expression_.code) {
      const auto number = static_cast<int>(values_.size());
      values_.push_back(emit(instruction));
      for (const ir::OverflowCount& overflow_count : expression_.overflow_counts) {
        if (overflow_count.value != number) continue;
        add({Operation::OverflowCount,
             DType::Float32,
             {},
             {values_.back(), -1, -1},
             &overflow_count.view,
             overflow_count.limit});
      }
      bool is_stored = false;
      for (const ir::Store& store : expression_.stores) {
        if (store.value != number) continue;
        emit_store(store, values_.back());
        is_stored = is_stored || (!store.reduces() && store.view.dtype == instruction.dtype);
      }
      if (is_stored) values_.back() = rounded(number);
    }
  }

 private:
  int add(const Operation& operation) {
    operations.push_back(operation);
    return static_cast<int>(operations.size()) - 1;
  }

  /// The value of instruction `number`, rounded to its type if that is a narrow float.
  int rounded(int number) {
    const int value = values_[number];
    const DType dtype = expression_.code[number].dtype;
    const Operation& source = operations[value];
    const bool is_exact = source.dtype == dtype &&
                          (source.kind == Operation::Load || source.kind == Operation::Round);
    return !is_narrow(dtype) || is_exact ? value
                                         : add({Operation::Round, dtype, {}, {value, -1, -1}});
  }

  int emit(const Instruction& instruction) {
    const DType dtype = instruction.dtype;
    if (instruction.kind == Instruction::Product) return add({Operation::Product, DType::Float32});
    if (instruction.kind == Instruction::Load) {
      return add({.kind = Operation::Load,
                  .dtype = dtype,
                  .view = &expression_.loads[instruction.operands[0]]});
    }
    const bool casts = instruction.op == ScalarOp::Cast;
    Operation operation{casts ? Operation::Convert : Operation::Apply, dtype, instruction.op};
    for (int i = 0; i < ir::info(instruction.op).operands; ++i) {
      const int number = instruction.operands[i];
      operation.operands[i] = instruction.op == ScalarOp::Equal ? rounded(number) : values_[number];
    }
    const int first = operation.operands[0];
    const bool is_free = casts && conversion(lane_of(operations[first].dtype), dtype) == nullptr;
    const int value = is_free ? first : add(operation);
    const bool wraps = is_integer(dtype) && size_of(dtype) < 8;
    if (!wraps && !(casts && is_narrow(dtype))) return value;
    return add({Operation::Round, dtype, {}, {value, -1, -1}});
  }

  /// If `value` converts a float32 to double, the operation that gives the float32. Otherwise -1.
  int widened(int value) const {
    const Operation& operation = operations[value];
    const bool widens = operation.kind == Operation::Convert && operation.dtype == DType::Float64 &&
                        lane_of(operations[operation.operands[0]].dtype) == DType::Float32;
    return widens ? operation.operands[0] : -1;
  }

  void emit_store(const ir::Store& store, int value) {
    const DType lane = lane_of(store.view.dtype);
    Accumulate accumulate = store.reduces() ? accumulator(simd_, store.combiner, lane) : nullptr;
    const Operation source = operations[value];
    // Sums of double(x) and of double(x)^2 have loops that widen the floats themselves.
    if (accumulate == simd_.sum_doubles && widened(value) >= 0) {
      value = widened(value);
      accumulate = simd_.sum_widened;
    } else if (accumulate == simd_.sum_doubles && source.op == ScalarOp::Mul &&
               source.operands[0] == source.operands[1] && widened(source.operands[0]) >= 0) {
      value = widened(source.operands[0]);
      accumulate = simd_.sum_widened_squares;
    } else if (source.kind == Operation::Round && source.dtype == store.view.dtype &&
               !store.reduces()) {
      value = source.operands[0];  // The store itself rounds.
    }
    // Copy a loaded value first. It may be a broadcast, of which only one group exists, or lie in
    // memory that another store will overwrite.
    if (const Operation& loaded = operations[value];
        loaded.kind == Operation::Load && (!store.reduces() || loaded.view->repeats())) {
      value = add({Operation::Apply, lane_of(loaded.dtype), ScalarOp::Cast, {value, -1, -1}});
    }
    Operation& stored = operations[value];
    if (!store.reduces() && store.view.dtype == lane && stored.kind != Operation::Product &&
        stored.view == nullptr && store.view.buffer != ir::kIotaBuffer) {
      stored.view = &store.view;
    }
    results.push_back({value, &store, accumulate});
  }

  const Simd& simd_;
  const ir::Expression& expression_;
  std::vector<int> values_;  // For each instruction, its operation.
};

}  // namespace

Selection select_operations(const KernelSpec& spec) { return Selector(spec); }

}  // namespace onnxgrad::cpu
