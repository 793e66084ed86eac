// Lowers an expression's Operations to vector IR. Functions such as exp are expanded inline, from
// the same source as the compiled loops use (elementary-inl.hpp).
#include "cpu/expression/vector_ir.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "cpu/expression/operations.hpp"

namespace onnxgrad::cpu {
namespace {

using ir::ScalarOp;
using Array = VectorIr::Array;
using enum VectorIr::Code;

/// Builds the IR, in which a value is the index of its line. It clears `possible` on anything that
/// the IR cannot express.
class Writer {
 public:
  Writer(const KernelSpec& spec, int64_t lanes)
      : code{lanes, {}, {}, {}},
        simd_(spec.simd),
        selection_(select_operations(spec)),
        values_(selection_.operations.size(), -1) {
    std::vector<VectorIr::Line> stores;
    int reductions = 0;
    for (const auto& [operation, store, accumulate] : selection_.results) {
      const int value = value_of(operation);
      if (store->reduces()) {
        add_sum(value, store->view, accumulate, reductions++);
      } else {
        stores.push_back(store_of(value, store->view));
        possible = possible && is_stored_type(store->view.dtype) && store->view.strides.back() == 1;
      }
    }
    for (const Operation& operation : selection_.operations) {
      if (operation.kind != Operation::OverflowCount) continue;
      const int large =
          add(NotLess, magnitude(value_of(operation.operands[0])), splat(operation.limit));
      code.lines.push_back(
          {Count, {large, -1, -1}, array({Array::OverflowCount, DType::Float32, operation.view})});
    }
    code.lines.insert(code.lines.end(), stores.begin(), stores.end());
  }

  VectorIr code;
  bool possible = true;

 private:
  static bool is_stored_type(DType dtype) {
    return lane_of(dtype) == DType::Float32 && !is_compact(dtype);
  }
  int refuse() {
    possible = false;
    return splat(0);
  }
  uint32_t array(const Array& entry) {
    code.arrays.push_back(entry);
    return static_cast<uint32_t>(code.arrays.size() - 1);
  }
  /// Appends a line, or reuses an equal one (common subexpression elimination).
  int add(const VectorIr::Line& line) {
    const auto index = static_cast<int>(std::ranges::find(code.lines, line) - code.lines.begin());
    if (index < std::ssize(code.lines)) return index;
    code.lines.push_back(line);
    traits_.resize(index);
    traits_.push_back({is_bfloat16(line), is_only_moved(line)});
    return index;
  }
  int add(VectorIr::Code op, int a, int b = -1, int c = -1) { return add({op, {a, b, c}}); }
  int truth(int mask) { return add(Keep, splat(1), mask); }

  // The operations that elementary-inl.hpp is written in. Here they emit lines.
  using Vector = int;
  int word(uint32_t bits) { return add({.code = Constant, .number = bits}); }
  int splat(float value) { return word(std::bit_cast<uint32_t>(value)); }
  int plus(int a, int b) { return add(Add, a, b); }
  int minus(int a, int b) { return add(Sub, a, b); }
  int times(int a, int b) { return add(Mul, a, b); }
  int over(int a, int b) { return add(Div, a, b); }
  int root(int x) { return add(Sqrt, x); }
  int mul_add(int a, int b, int c) { return add(MulAdd, a, b, c); }
  int at_least(int x, int low) { return add(Max, low, x); }
  int at_most(int x, int high) { return add(Min, high, x); }
  int bit_and(int a, int b) { return add(And, a, b); }
  int bit_or(int a, int b) { return add(Or, a, b); }
  int bit_xor(int a, int b) { return add(Xor, a, b); }
  int less(int a, int b) { return add(Less, a, b); }
  int equal(int a, int b) { return add(Equal, a, b); }
  int choose(int mask, int if_so, int if_not) { return add(Blend, if_not, if_so, mask); }
  int add_words(int a, int b) { return add(AddWords, a, b); }
  int sub_words(int a, int b) { return add(SubWords, a, b); }
  template <int kBits>
  int shift_left(int x) {
    return add({ShiftLeft, {x, -1, -1}, kBits});
  }
  template <int kBits>
  int shift_right(int x) {
    return add({ShiftRight, {x, -1, -1}, kBits});
  }
  bool can_scale() const { return code.lanes == 16; }
  int scaled(int x, int n) { return add(Scale, x, n); }

#define ONNXGRAD_ELEMENTARY
#include "cpu/expression/elementary-inl.hpp"
#undef ONNXGRAD_ELEMENTARY

  VectorIr::Line store_of(int value, const ir::View& view) {
    const uint32_t target = array({Array::Target, view.dtype, &view});
    if (view.dtype == DType::BFloat16) {
      const VectorIr::Line rounded{ToBfloat16, {value, -1, -1}};
      if (rounds_by_instruction(value) && !contains(code.lines, rounded))
        return {RoundAndStore, rounded.operands, target};
      value = to_bfloat16(value);
    }
    // A load is deferred until its use, by when an earlier store might have overwritten its memory.
    // So it is first copied to a register.
    return {Store, {code.lines[value].code <= Load ? add(Copy, value) : value, -1, -1}, target};
  }

  void add_sum(int value, const ir::View& view, Accumulate accumulate, int reduction) {
    const bool squares = accumulate == simd_.sum_widened_squares;
    possible =
        possible && (squares || accumulate == simd_.sum_floats || accumulate == simd_.sum_widened);
    const auto kind = view.strides.back() == 0 ? Array::RowSums : Array::ColumnSums;
    code.lines.push_back({squares ? SumSquares : Sum,
                          {value, -1, -1},
                          array({kind, lane_of(view.dtype), &view, reduction})});
  }

  /// Whether the value is known to be exact in bf16, so that rounding would change nothing.
  bool is_bfloat16(const VectorIr::Line& line) const {
    const auto operand = [&](size_t i) { return traits_[line.operands[i]].is_bfloat16; };
    switch (line.code) {
      case Constant: return (line.number & 0xFFFF) == 0;
      case Scalar: return code.scalars[line.number]->dtype == DType::BFloat16;
      case Load: return code.arrays[line.number].dtype == DType::BFloat16;
      case Keep: return operand(0);
      case Min:
      case Max:
      case Blend: return operand(0) && operand(1);
      default: return line.code == ToBfloat16;
    }
  }

  /// Whether the value may be a denormal straight from a tensor, which no arithmetic has flushed. A
  /// copy must keep it, so the bf16 conversion instruction cannot be used.
  bool is_only_moved(const VectorIr::Line& line) const {
    const auto operand = [&](size_t i) { return traits_[line.operands[i]].is_only_moved; };
    if (line.code == Load) return code.arrays[line.number].kind != Array::Product;
    if (line.code == Blend) return operand(0) || operand(1);
    return (line.code == Keep || line.code == And || line.code == Xor) && operand(0);
  }

  bool rounds_by_instruction(int x) const {
    return code.lanes == 16 && simd_.converts_bfloat16 && !traits_[x].is_only_moved &&
           !traits_[x].is_bfloat16;
  }

  int to_bfloat16(int x) {
    if (traits_[x].is_bfloat16) return x;
    if (rounds_by_instruction(x)) return add(ToBfloat16, x);
    const int odd = bit_and(shift_right<16>(x), word(1));
    const int rounded = bit_and(add_words(add_words(odd, x), word(0x7FFF)), word(0xFFFF0000));
    return choose(add(Unordered, x, x), word(0x7FC00000), rounded);
  }

  int select(int condition, int if_so, int if_not) {
    const VectorIr::Line line = code.lines[condition];
    // A condition that `truth` made from a comparison still has its mask.
    if (line.code == Keep) return choose(line.operands[1], if_so, if_not);
    return choose(equal(condition, splat(0)), if_not, if_so);
  }

  int apply(ScalarOp op, int a, int b, int c) {
    switch (op) {
      case ScalarOp::Cast: return a;
      case ScalarOp::Neg: return negated(a);
      case ScalarOp::Abs: return magnitude(a);
      case ScalarOp::Relu: return at_least(a, splat(0));
      case ScalarOp::Floor: return add(Floor, a);
      case ScalarOp::Ceil: return add(Ceil, a);
      case ScalarOp::Round: return nearest_integer(a);
      case ScalarOp::Sqrt: return root(a);
      case ScalarOp::Exp: return exp(a);
      case ScalarOp::Tanh: return tanh(a);
      case ScalarOp::Expm1: return expm1(a);
      case ScalarOp::Log: return log(a);
      case ScalarOp::Log1p: return log1p(a);
      case ScalarOp::Sigmoid: return sigmoid(a);
      case ScalarOp::Erf: return erf(a);
      case ScalarOp::Asin: return asin(a);
      case ScalarOp::Acos: return acos(a);
      case ScalarOp::Atan: return atan(a);
      case ScalarOp::Add: return plus(a, b);
      case ScalarOp::Sub: return minus(a, b);
      case ScalarOp::Mul: return times(a, b);
      case ScalarOp::Div: return over(a, b);
      case ScalarOp::Max: return choose(add(Unordered, b, b), b, at_least(a, b));
      case ScalarOp::Min: return choose(add(Unordered, b, b), b, at_most(a, b));
      case ScalarOp::Equal: return truth(equal(a, b));
      case ScalarOp::Less: return truth(less(a, b));
      case ScalarOp::LessEqual: return truth(add(LessEqual, a, b));
      case ScalarOp::Clamp: return at_most(at_least(a, b), c);
      case ScalarOp::Select: return select(a, b, c);
      default: return refuse();
    }
  }

  int load(const ir::View& view) {
    if (view.distinct_size() == 1) {
      code.scalars.push_back(&view);
      return add({.code = Scalar, .number = static_cast<uint32_t>(code.scalars.size() - 1)});
    }
    const int64_t stride = view.strides.back();
    if (stride == 0 ? view.dtype != DType::Float32 : stride != 1 || !is_stored_type(view.dtype))
      return refuse();
    return add({.code = Load, .number = array({Array::Source, view.dtype, &view})});
  }

  /// A Random operation, as a load of numbers that the driver generates. The key must be a scalar,
  /// and the counter a view of the iota buffer.
  int drawn(const Operation& key, const Operation& counter) {
    if (key.kind != Operation::Load || key.view->distinct_size() != 1 ||
        key.view->buffer == ir::kIotaBuffer || counter.kind != Operation::Load ||
        counter.view->buffer != ir::kIotaBuffer || counter.view->strides.back() == 0) {
      return refuse();
    }
    return add(
        {.code = Load,
         .number = array({Array::Drawn, DType::Float32, counter.view, -1, false, key.view})});
  }

  int write(const Operation& operation) {
    if (lane_of(operation.dtype) != DType::Float32) return refuse();
    if (operation.op == ScalarOp::Random) {
      return drawn(selection_.operations[operation.operands[0]],
                   selection_.operations[operation.operands[1]]);
    }
    std::array<int, 3> x{};
    for (size_t i = 0; i < 3; ++i)
      x[i] = operation.operands[i] < 0 ? -1 : value_of(operation.operands[i]);
    switch (operation.kind) {
      case Operation::Product:
        return add({.code = Load, .number = array({Array::Product, DType::Float32, nullptr})});
      case Operation::Load: return load(*operation.view);
      case Operation::Apply: return apply(operation.op, x[0], x[1], x[2]);
      case Operation::Round:
        if (operation.dtype == DType::Float16) return add(ToHalf, x[0]);
        return operation.dtype == DType::BFloat16 ? to_bfloat16(x[0]) : refuse();
      default: return refuse();
    }
  }

  int value_of(int operation) {
    if (values_[operation] < 0) values_[operation] = write(selection_.operations[operation]);
    return values_[operation];
  }

  struct Traits {
    bool is_bfloat16, is_only_moved;
  };

  const Simd& simd_;
  std::vector<Traits> traits_;  // For each line that has a value.
  Selection selection_;
  std::vector<int> values_;  // For each operation, its line.
};

}  // namespace

std::optional<VectorIr> to_vector_ir(const KernelSpec& spec, int64_t lanes) {
  Writer writer(spec, lanes);
  return writer.possible ? std::optional(std::move(writer.code)) : std::nullopt;
}

}  // namespace onnxgrad::cpu
