// Each scalar operation in the few that vector code has.
#include "cpu/vector_code.hpp"

#include <algorithm>
#include <bit>

#include "cpu/fits.hpp"
#include "cpu/operations.hpp"

namespace onnxgrad::cpu {
namespace {

using ir::ScalarOp;
using Array = VectorCode::Array;
using enum VectorCode::Code;

constexpr uint32_t kSign = 0x80000000;

class Writer {
 public:
  Writer(const Setting& setting, int64_t lanes)
      : code{lanes, {}, {}, {}},
        simd_(setting.simd),
        selection_(select_operations(setting)),
        values_(selection_.operations.size(), -1) {
    std::vector<VectorCode::Line> stores;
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
      if (operation.kind != Operation::Tally) continue;
      const int large = add(NotLess, abs(value_of(operation.operands[0])), number(operation.limit));
      code.lines.push_back(
          {Count, {large, -1, -1}, array({Array::Tally, DType::Float32, operation.view})});
    }
    code.lines.insert(code.lines.end(), stores.begin(), stores.end());
  }

  VectorCode code;
  bool possible = true;

 private:
  static bool is_stored_type(DType dtype) {
    return lane_of(dtype) == DType::Float32 && !is_compact(dtype);
  }
  int refuse() {
    possible = false;
    return number(0);
  }
  uint32_t array(const Array& entry) {
    code.arrays.push_back(entry);
    return static_cast<uint32_t>(code.arrays.size() - 1);
  }
  int add(const VectorCode::Line& line) {
    const auto index = static_cast<int>(std::ranges::find(code.lines, line) - code.lines.begin());
    if (index == std::ssize(code.lines)) code.lines.push_back(line);
    return index;
  }
  int add(VectorCode::Code op, int a, int b = -1, int c = -1) { return add({op, {a, b, c}}); }
  int shift(VectorCode::Code op, int a, uint32_t count) { return add({op, {a, -1, -1}, count}); }
  int bits(uint32_t word) { return add({.code = Constant, .number = word}); }
  int number(float value) { return bits(std::bit_cast<uint32_t>(value)); }
  int abs(int x) { return add(And, x, bits(~kSign)); }
  int truth(int mask) { return add(Keep, number(1), mask); }
  int choose(int mask, int if_so, int if_not) { return add(Blend, if_not, if_so, mask); }

  VectorCode::Line store_of(int value, const ir::View& view) {
    const uint32_t target = array({Array::Target, view.dtype, &view});
    if (view.dtype == DType::BFloat16) {
      const VectorCode::Line rounded{ToBfloat16, {value, -1, -1}};
      if (rounds_by_instruction(value) && !contains(code.lines, rounded))
        return {RoundAndStore, rounded.operands, target};
      value = to_bfloat16(value);
    }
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

  int polynomial(int x, std::span<const float> coefficients) {
    int total = number(coefficients[0]);
    for (const float each : coefficients.subspan(1)) total = add(MulAdd, total, x, number(each));
    return total;
  }

  int exp(int x) {
    x = add(Min, number(fit::kExpHighest), add(Max, number(fit::kExpLowest), x));
    const int shifted = add(MulAdd, x, number(fit::kLog2E), number(fit::kRounder));
    const int n = add(Sub, shifted, number(fit::kRounder));
    const int rest = add(MulAdd, n, number(fit::kLn2Low), add(MulAdd, n, number(fit::kLn2High), x));
    const int power = polynomial(rest, fit::kExp);
    if (code.lanes == 16) return add(Scale, power, n);
    const int biased = add(SubWords, shifted, bits(std::bit_cast<uint32_t>(fit::kRounder) - 254));
    const int half = shift(ShiftRight, biased, 1);
    const int other_half = shift(ShiftLeft, add(SubWords, biased, half), 23);
    return add(Mul, add(Mul, power, shift(ShiftLeft, half, 23)), other_half);
  }

  int tanh(int x) {
    const int far =
        add(Sub, number(1), add(Div, number(2), add(Add, exp(add(Add, x, x)), number(1))));
    const int square = add(Mul, x, x);
    const int near = add(Mul, polynomial(square, fit::kTanhNear), x);
    return choose(add(Less, square, number(fit::kTanhSquareLimit)), near, far);
  }

  int erf(int x) {
    const int size = add(Min, number(4), abs(x));
    const int unsigned_far = abs(add(Sub, number(1), exp(polynomial(size, fit::kErfFar))));
    const int far = add(Or, unsigned_far, add(And, x, bits(kSign)));
    const int near = add(Mul, polynomial(add(Mul, x, x), fit::kErfNear), x);
    return choose(add(Less, size, number(1)), near, far);
  }

  /// Whether rounding to it would change nothing.
  bool is_bfloat16(int x) const {
    const auto& [op, operands, word] = code.lines[x];
    switch (op) {
      case Constant: return (word & 0xFFFF) == 0;
      case Scalar: return code.scalars[word]->dtype == DType::BFloat16;
      case Load: return code.arrays[word].dtype == DType::BFloat16;
      case Keep: return is_bfloat16(operands[0]);
      case Min:
      case Max:
      case Blend: return is_bfloat16(operands[0]) && is_bfloat16(operands[1]);
      default: return op == ToBfloat16;
    }
  }

  /// Whether it may be a denormal of a tensor's, which no arithmetic has flushed.
  bool is_only_moved(int x) const {
    const auto& [op, operands, word] = code.lines[x];
    if (op == Load) return code.arrays[word].kind != Array::Product;
    if (op == Blend) return is_only_moved(operands[0]) || is_only_moved(operands[1]);
    return (op == Keep || op == And || op == Xor) && is_only_moved(operands[0]);
  }

  bool rounds_by_instruction(int x) const {
    return code.lanes == 16 && simd_.converts_bfloat16 && !is_only_moved(x) && !is_bfloat16(x);
  }

  int to_bfloat16(int x) {
    if (is_bfloat16(x)) return x;
    if (rounds_by_instruction(x)) return add(ToBfloat16, x);
    const int odd = add(And, shift(ShiftRight, x, 16), bits(1));
    const int rounded =
        add(And, add(AddWords, add(AddWords, odd, x), bits(0x7FFF)), bits(0xFFFF0000));
    return choose(add(Unordered, x, x), bits(0x7FC00000), rounded);
  }

  int select(int condition, int if_so, int if_not) {
    const VectorCode::Line line = code.lines[condition];
    if (line.code == Keep) return choose(line.operands[1], if_so, if_not);
    return choose(add(Equal, condition, number(0)), if_not, if_so);
  }

  int apply(ScalarOp op, int a, int b, int c) {
    switch (op) {
      case ScalarOp::Cast: return a;
      case ScalarOp::Neg: return add(Xor, a, bits(kSign));
      case ScalarOp::Abs: return abs(a);
      case ScalarOp::Relu: return add(Max, number(0), a);
      case ScalarOp::Floor: return add(Floor, a);
      case ScalarOp::Ceil: return add(Ceil, a);
      case ScalarOp::Sqrt: return add(Sqrt, a);
      case ScalarOp::Exp: return exp(a);
      case ScalarOp::Tanh: return tanh(a);
      case ScalarOp::Sigmoid:
        return add(Div, number(1), add(Add, exp(add(Xor, a, bits(kSign))), number(1)));
      case ScalarOp::Erf: return erf(a);
      case ScalarOp::Add: return add(Add, a, b);
      case ScalarOp::Sub: return add(Sub, a, b);
      case ScalarOp::Mul: return add(Mul, a, b);
      case ScalarOp::Div: return add(Div, a, b);
      case ScalarOp::Max: return choose(add(Unordered, b, b), b, add(Max, b, a));
      case ScalarOp::Min: return choose(add(Unordered, b, b), b, add(Min, b, a));
      case ScalarOp::Equal: return truth(add(Equal, a, b));
      case ScalarOp::Less: return truth(add(Less, a, b));
      case ScalarOp::LessEqual: return truth(add(LessEqual, a, b));
      case ScalarOp::Clamp: return add(Min, c, add(Max, b, a));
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

  const Simd& simd_;
  Selection selection_;
  std::vector<int> values_;  // For each operation, its line.
};

}  // namespace

std::optional<VectorCode> to_vector_code(const Setting& setting, int64_t lanes) {
  Writer writer(setting, lanes);
  return writer.possible ? std::optional(std::move(writer.code)) : std::nullopt;
}

}  // namespace onnxgrad::cpu
