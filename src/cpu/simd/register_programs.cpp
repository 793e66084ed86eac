// Runs register programs (cpu/expression/register_program.hpp), and holds the vector form of each
// scalar operation on float32. Each instruction is applied to eight vectors, which spreads the cost
// of its dispatch. Booleans are the floats 0 and 1.
#include <atomic>

#include "cpu/simd/targets.hpp"

#define HWY_TARGET_INCLUDE "cpu/simd/register_programs.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/narrow-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace onnxgrad::cpu::HWY_NAMESPACE {

using ir::ScalarOp;

// Below this, pi as a sum of three floats is precise enough for range reduction.
constexpr float kLargestAngle = 1e5F;

/// Recomputes with libm the lanes of `result` whose angle is too large.
HWY_NOINLINE Vector with_large_angles(Vector x, Vector result, bool is_cosine) {
  float angles[kLanes], values[kLanes];
  store(x, angles);
  store(result, values);
  for (int64_t i = 0; i < kLanes; ++i) {
    if (std::abs(angles[i]) < kLargestAngle) continue;
    values[i] = is_cosine ? std::cos(angles[i]) : std::sin(angles[i]);
  }
  return load(values);
}

/// sin(x), or cos(x). Cody-Waite range reduction subtracts a multiple of pi, which for the cosine
/// is offset by pi / 2, and a polynomial gives the sine of the rest. It needs true FMA.
template <bool kCosine>
HWY_INLINE Vector sine(Vector x) {
  const Vector size = hn::Abs(x);
  const Vector turns = mul_add(size, splat(0.318309886F), splat(kCosine ? 0.5F : 0));
  const Vector rounded = plus(turns, splat(kRounder));
  const Vector n = minus(minus(rounded, splat(kRounder)), splat(kCosine ? 0.5F : 0));
  Vector rest = size;
  for (const float part : {-0x1.921fb6p1F, 0x1.777a5cp-24F, 0x1.ee59dap-49F})
    rest = mul_add(n, splat(part), rest);
  const Vector square = times(rest, rest);
  const Vector tail =
      polynomial(square, 2.599466143e-6F, -1.980684174e-4F, 8.333030157e-3F, -1.666665822e-1F);
  Vector result = at_most(at_least(mul_add(times(tail, square), rest, rest), splat(-1)), splat(1));
  result = bit_xor(result, shift_left<31>(rounded));
  result = kCosine ? choose(less(size, splat(0x1p-12F)), splat(1), result)
                   : bit_xor(result, bit_and(x, word(kSignBit)));
  const bool is_near = hn::AllTrue(kFloats, less(size, splat(kLargestAngle)));
  return HWY_LIKELY(is_near) ? result : with_large_angles(x, result, kCosine);
}

template <ScalarOp kOp>
HWY_INLINE Vector compute(Vector a, Vector b, Vector c) {
  using enum ScalarOp;
  if constexpr (kOp == Neg) return hn::Neg(a);
  if constexpr (kOp == Abs) return hn::Abs(a);
  if constexpr (kOp == Relu) return at_least(a, splat(0));
  if constexpr (kOp == Sqrt) return hn::Sqrt(a);
  if constexpr (kOp == Exp) return exp(a);
  if constexpr (kOp == Expm1) return expm1(a);
  if constexpr (kOp == Log) return log(a);
  if constexpr (kOp == Log1p) return log1p(a);
  if constexpr (kOp == Sin || kOp == Cos) return sine<kOp == Cos>(a);
  if constexpr (kOp == Tanh) return tanh(a);
  if constexpr (kOp == Sigmoid) return sigmoid(a);
  if constexpr (kOp == Erf) return erf(a);
  if constexpr (kOp == Floor) return hn::Floor(a);
  if constexpr (kOp == Ceil) return hn::Ceil(a);
  if constexpr (kOp == Round) return nearest_integer(a);
  if constexpr (kOp == Asin) return asin(a);
  if constexpr (kOp == Acos) return acos(a);
  if constexpr (kOp == Atan) return atan(a);
  if constexpr (kOp == Add) return hn::Add(a, b);
  if constexpr (kOp == Sub) return hn::Sub(a, b);
  if constexpr (kOp == Mul) return hn::Mul(a, b);
  if constexpr (kOp == Div) return hn::Div(a, b);
  if constexpr (kOp == Max) return larger(a, b);
  if constexpr (kOp == Min) return hn::IfThenElse(hn::IsNaN(b), b, at_most(a, b));
  if constexpr (kOp == Equal) return hn::IfThenElseZero(hn::Eq(a, b), splat(1));
  if constexpr (kOp == Less) return hn::IfThenElseZero(hn::Lt(a, b), splat(1));
  if constexpr (kOp == LessEqual) return hn::IfThenElseZero(hn::Le(a, b), splat(1));
  if constexpr (kOp == Clamp) return at_most(at_least(a, b), c);
  if constexpr (kOp == Select) return hn::IfThenElse(hn::Eq(a, splat(0)), c, b);
}

// The instruction set. The running value can be the FIRST operand, EITHER of two, or ANY of three.
// For a commutative operation it is always the first.
// clang-format off
#define ONNXGRAD_INSTRUCTIONS(FIRST, EITHER, ANY)                                            \
  FIRST(Neg) FIRST(Abs) FIRST(Relu) FIRST(Floor) FIRST(Ceil) FIRST(Round) FIRST(Sqrt)   \
  FIRST(Exp) FIRST(Expm1) FIRST(Log) FIRST(Log1p) FIRST(Tanh) FIRST(Sigmoid) FIRST(Erf) \
  FIRST(Sin) FIRST(Cos) FIRST(Asin) FIRST(Acos) FIRST(Atan)                             \
  FIRST(Add) EITHER(Sub) FIRST(Mul) EITHER(Div) EITHER(Max) EITHER(Min)                 \
  FIRST(Equal) EITHER(Less) EITHER(LessEqual) ANY(Clamp) ANY(Select)
// clang-format on

HWY_INLINE float* address(const Argument* bases, const Place& place, size_t index) {
  const Argument argument = place.in(bases);
  return static_cast<float*>(const_cast<void*>(argument.data)) + (index & argument.mask);
}

template <int kCount, class Update>
HWY_INLINE void update_each(Vector (&x)[kCount], const Update& update) {
#pragma GCC unroll 8
  for (int i = 0; i < kCount; ++i) x[i] = update(x[i], i * kLanes);
}

/// Applies kOp with the running value `x` as operand kPosition. The other operands come from
/// memory.
template <ScalarOp kOp, int kPosition, int kCount>
HWY_INLINE void apply(Vector (&x)[kCount], const RegisterInstruction& instruction,
                      const Argument* bases, size_t index) {
  constexpr int kOperands = ir::info(kOp).operands;
  const float* first = kOperands > 1 ? address(bases, instruction.first, index) : nullptr;
  const float* second = kOperands > 2 ? address(bases, instruction.second, index) : nullptr;
  update_each(x, [&](Vector own, int64_t at) ONNXGRAD_LAMBDA {
    const Vector a = kOperands > 1 ? load(first + at) : own;
    const Vector b = kOperands > 2 ? load(second + at) : own;
    if constexpr (kPosition == 0) return compute<kOp>(own, a, b);
    return kPosition == 1 ? compute<kOp>(a, own, b) : compute<kOp>(a, b, own);
  });
}

/// Counts the elements of `x` that are NaN or at least `limit` in magnitude. Only the first `left`
/// are valid. Overflows are rare, so it first checks whether there are any.
template <int kCount>
HWY_INLINE void overflow_count(Vector (&x)[kCount], float limit, int64_t left, float* counter) {
  auto small = hn::Lt(hn::Abs(x[0]), splat(limit));
#pragma GCC unroll 8
  for (int i = 1; i < kCount; ++i) small = hn::And(small, hn::Lt(hn::Abs(x[i]), splat(limit)));
  if (HWY_LIKELY(hn::AllTrue(kFloats, small))) return;
  size_t found = 0;
#pragma GCC unroll 8
  for (int i = 0; i < kCount; ++i) {
    const auto real = hn::FirstN(kFloats, std::clamp<int64_t>(left - i * kLanes, 0, kLanes));
    found += hn::CountTrue(kFloats, hn::AndNot(hn::Lt(hn::Abs(x[i]), splat(limit)), real));
  }
  std::atomic_ref(*reinterpret_cast<uint64_t*>(counter))
      .fetch_add(found, std::memory_order_relaxed);
}

/// Executes one instruction on the running value `x`.
template <int kCount>
HWY_INLINE void follow(Vector (&x)[kCount], const RegisterInstruction& instruction,
                       const Argument* bases, int64_t index, int64_t count) {
  using enum ScalarOp;
  // Most instructions are one of these, and two comparisons cost far less than the switch.
  if (instruction.code == RegisterInstruction::code_of(Mul, 0))
    return apply<Mul, 0>(x, instruction, bases, index);
  if (instruction.code == RegisterInstruction::code_of(Add, 0))
    return apply<Add, 0>(x, instruction, bases, index);
  switch (instruction.code) {
    case RegisterInstruction::RoundToBFloat16:
      return update_each(x,
                         [](Vector own, int64_t) ONNXGRAD_LAMBDA { return nearest_bfloat16(own); });
    case RegisterInstruction::RoundToFloat16:
      return update_each(x,
                         [](Vector own, int64_t) ONNXGRAD_LAMBDA { return nearest_float16(own); });
    case RegisterInstruction::OverflowCount:
      return overflow_count(x, instruction.limit, count - index,
                            address(bases, instruction.first, 0));
#define ONNXGRAD_CASE(op, position)                \
  case RegisterInstruction::code_of(op, position): \
    return apply<op, position>(x, instruction, bases, index);
#define ONNXGRAD_FIRST(op) ONNXGRAD_CASE(op, 0)
#define ONNXGRAD_EITHER(op) ONNXGRAD_FIRST(op) ONNXGRAD_CASE(op, 1)
#define ONNXGRAD_ANY(op) ONNXGRAD_EITHER(op) ONNXGRAD_CASE(op, 2)
      ONNXGRAD_INSTRUCTIONS(ONNXGRAD_FIRST, ONNXGRAD_EITHER, ONNXGRAD_ANY)
    default: return;
  }
}

/// Runs the program on groups of kCount vectors, from `index` for as long as a group starts before
/// `end`. Returns the index after the last group.
template <int kCount>
int64_t run_groups(std::span<const RegisterInstruction> instructions, const Argument* bases,
                   int64_t index, int64_t end, int64_t count) {
  Vector x[kCount];
#pragma GCC unroll 8
  for (int i = 0; i < kCount; ++i) x[i] = splat(0);
  for (; index < end; index += kCount * kLanes) {
    for (const RegisterInstruction& instruction : instructions) {
      if (instruction.source) {
        const float* source = address(bases, *instruction.source, index);
        update_each(x, [&](Vector, int64_t at) ONNXGRAD_LAMBDA { return load(source + at); });
      }
      follow(x, instruction, bases, index, count);
      if (!instruction.target) continue;
      float* target = address(bases, *instruction.target, index);
      update_each(x, [&](Vector own, int64_t at) ONNXGRAD_LAMBDA {
        store(own, target + at);
        return own;
      });
    }
  }
  return index;
}

void run_register_program(std::span<const RegisterInstruction> instructions, const Argument* bases,
                          int64_t count) {
  int64_t done = 0;
  // The portable target is a last resort, and not worth the compile time of the unrolled version.
  if constexpr (kHasVectors)
    done = run_groups<8>(instructions, bases, 0, count - 7 * kLanes, count);
  if (done < count) run_groups<1>(instructions, bases, done, count, count);
}

void fill_register_programs(Simd& simd) {
  simd.run_register_program = run_register_program;
#define ONNXGRAD_ENTER(op) simd.has_instruction[static_cast<size_t>(ScalarOp::op)] = true;
  ONNXGRAD_INSTRUCTIONS(ONNXGRAD_ENTER, ONNXGRAD_ENTER, ONNXGRAD_ENTER)
  // On the portable target these are wrong for large numbers, so it uses plain C++ for them.
  for (const ScalarOp op : {ScalarOp::Floor, ScalarOp::Ceil, ScalarOp::Sin, ScalarOp::Cos}) {
    simd.has_instruction[static_cast<size_t>(op)] = kHasVectors;
  }
}

}  // namespace onnxgrad::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
const onnxgrad::cpu::Fillers onnxgrad::cpu::kRegisterPrograms =
    ONNXGRAD_FOR_EACH_ISA(fill_register_programs);
#endif
