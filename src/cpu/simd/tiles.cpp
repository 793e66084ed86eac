// The vector form of each scalar operation, and sums. Truth values are the floats 0 and 1.
#include "core/random.hpp"
#include "cpu/simd/targets.hpp"

#define HWY_TARGET_INCLUDE "cpu/simd/tiles.cpp"
#include <hwy/foreach_target.h>

// After foreach_target.h, so that they are compiled for each target.
#include <hwy/contrib/math/math-inl.h>

#include "cpu/simd/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace onnxgrad::cpu::HWY_NAMESPACE {

using ir::ScalarOp;

HWY_INLINE Vector log(Vector x) {
  const Vector finite = hn::IfThenElse(hn::Lt(x, splat(kInfinity)), hn::Log(kFloats, x), x);
  const Vector edge = hn::IfThenElse(hn::Eq(x, splat(0)), splat(-kInfinity), hn::NaN(kFloats));
  return hn::IfThenElse(hn::Gt(x, splat(0)), finite, edge);
}

template <ScalarOp kOp, class V>
HWY_INLINE V compute(V a, V b, V c) {
  using enum ScalarOp;
  const hn::DFromV<V> d;
  if constexpr (kOp == Cast) return a;
  if constexpr (kOp == Neg) return hn::Neg(a);
  if constexpr (kOp == Abs) return hn::Abs(a);
  if constexpr (kOp == Relu) return at_least(a, hn::Zero(d));
  if constexpr (kOp == Floor) return hn::Floor(a);
  if constexpr (kOp == Ceil) return hn::Ceil(a);
  if constexpr (kOp == Sqrt) return hn::Sqrt(a);
  if constexpr (kOp == Exp) return exp(a);
  if constexpr (kOp == Log) return log(a);
  if constexpr (kOp == Tanh) return tanh(a);
  if constexpr (kOp == Sigmoid) return sigmoid(a);
  if constexpr (kOp == Erf) return erf(a);
  if constexpr (kOp == Add) return hn::Add(a, b);
  if constexpr (kOp == Sub) return hn::Sub(a, b);
  if constexpr (kOp == Mul) return hn::Mul(a, b);
  if constexpr (kOp == Div) return hn::Div(a, b);
  if constexpr (kOp == Max) return hn::IfThenElse(hn::IsNaN(b), b, at_least(a, b));
  if constexpr (kOp == Min) return hn::IfThenElse(hn::IsNaN(b), b, at_most(a, b));
  if constexpr (kOp == Equal) return hn::IfThenElseZero(hn::Eq(a, b), splat(1));
  if constexpr (kOp == Less) return hn::IfThenElseZero(hn::Lt(a, b), splat(1));
  if constexpr (kOp == LessEqual) return hn::IfThenElseZero(hn::Le(a, b), splat(1));
  if constexpr (kOp == Clamp) return at_most(at_least(a, b), c);
  if constexpr (kOp == Select) return hn::IfThenElse(hn::Eq(a, splat(0)), c, b);
}

template <class D>
HWY_INLINE hn::Vec<D> load_argument(D d, const Argument& argument, size_t index) {
  return hn::LoadU(d, static_cast<const hn::TFromD<D>*>(argument.data) + (index & argument.mask));
}

template <class T, ScalarOp kOp>
void apply(void* result, const Argument* operands, size_t count) {
  constexpr int kCount = ir::info(kOp).operands;
  const hn::ScalableTag<T> d;
  const Argument a = operands[0], b = operands[1 % kCount], c = operands[2 % kCount];
#pragma GCC unroll 2
  for (size_t i = 0; i < count; i += hn::MaxLanes(d)) {
    hn::StoreU(compute<kOp>(load_argument(d, a, i), load_argument(d, b, i), load_argument(d, c, i)),
               d, static_cast<T*>(result) + i);
  }
}

template <class T, ScalarOp... kOps>
void enter(TileFunctions& functions) {
  ((functions[static_cast<size_t>(kOps)] = apply<T, kOps>), ...);
}

constexpr hn::ScalableTag<double> kDoubles;
constexpr hn::Rebind<float, hn::ScalableTag<double>> kFewerFloats;

void float_to_double(void* result, const Argument* operands, size_t count) {
  const Argument x = operands[0];
#pragma GCC unroll 4
  for (size_t i = 0; i < count; i += hn::MaxLanes(kDoubles)) {
    hn::StoreU(hn::PromoteTo(kDoubles, load_argument(kFewerFloats, x, i)), kDoubles,
               static_cast<double*>(result) + i);
  }
}

void double_to_float(void* result, const Argument* operands, size_t count) {
  const Argument x = operands[0];
  for (size_t i = 0; i < count; ++i) {
    static_cast<float*>(result)[i] =
        static_cast<float>(static_cast<const double*>(x.data)[i & x.mask]);
  }
}

// The compiler vectorizes the first loop where there is a 64-bit multiplication.
void random(void* result, const Argument* operands, size_t count) {
  auto* uniform = static_cast<float*>(result);
  const auto* keys = static_cast<const uint64_t*>(operands[0].data);
  const auto* counters = static_cast<const uint64_t*>(operands[1].data);
  const auto draw = [](uint64_t key, uint64_t counter) ONNXGRAD_LAMBDA {
    return static_cast<float>(static_cast<int32_t>(random_bits(key, counter) >> 40)) * 0x1p-24F;
  };
  if (operands[0].mask == 0 && operands[1].mask != 0) {
    for (size_t i = 0; i < count; ++i) uniform[i] = draw(keys[0], counters[i]);
    return;
  }
  for (size_t i = 0; i < count; ++i) {
    uniform[i] = draw(keys[i & operands[0].mask], counters[i & operands[1].mask]);
  }
}

/// Rows are added one after another, so that the sum does not depend on how they are grouped.
template <class T>
void sum(void* sums, const void* terms, const Block& block) {
  const hn::ScalableTag<T> d;
  constexpr int64_t kWidth = hn::MaxLanes(d);
  auto* totals = static_cast<T*>(sums);
  const auto* values = static_cast<const T*>(terms);
  const int64_t rows = block.rows, columns = block.columns, stride = block.row_stride;
  if (block.column_stride == 0) {
    for (int64_t row = 0; row < rows; ++row, values += columns) {
      auto even = hn::Zero(d), odd = hn::Zero(d);
      each_vector<kWidth>(columns, [&](int64_t i, int64_t count) ONNXGRAD_LAMBDA {
        const auto next = hn::Add(even, load_part(d, values + i, count));
        even = odd;
        odd = next;
      });
      totals[row * stride] += hn::GetLane(hn::SumOfLanes(d, hn::Add(even, odd)));
    }
    return;
  }
  const int64_t together = stride == 0 ? rows : 1;
  for (int64_t row = 0; row < rows; row += together, totals += stride, values += columns) {
    each_vector<kWidth>(columns, [&](int64_t i, int64_t count) ONNXGRAD_LAMBDA {
      auto total = load_part(d, totals + i, count);
      for (int64_t j = 0; j < together; ++j) {
        total = hn::Add(total, load_part(d, values + j * columns + i, count));
      }
      store_part(total, d, totals + i, count);
    });
  }
}

void fill_tiles(Simd& simd) {
  using enum ScalarOp;
  enter<float, Cast, Neg, Abs, Relu, Sqrt, Exp, Log, Tanh, Sigmoid, Erf, Add, Sub, Mul, Div, Max,
        Min, Equal, Less, LessEqual, Clamp, Select>(simd.float_ops);
#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
  enter<float, Floor, Ceil>(simd.float_ops);
#endif
  enter<double, Cast, Add, Sub, Mul, Div>(simd.double_ops);
  simd.float_to_double = float_to_double;
  simd.double_to_float = double_to_float;
  simd.random = random;
  simd.sum_floats = sum<float>;
  simd.sum_doubles = sum<double>;
}

}  // namespace onnxgrad::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
const onnxgrad::cpu::Fillers onnxgrad::cpu::kTiles = ONNXGRAD_FOR_EACH_ISA(fill_tiles);
#endif
