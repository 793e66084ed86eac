// Scalar C++ loops for the operations and types that have no vector code, and the choice between
// the two.
#include "cpu/expression/lanes.hpp"

#include <cmath>

#include "core/convert.hpp"
#include "graph/builders/reductions.hpp"

namespace onnxgrad::cpu {
namespace {

using ir::Combiner;
using ir::ScalarOp;

template <class T>
T element(const Argument& argument, size_t index) {
  return static_cast<const T*>(argument.data)[index & argument.mask];
}

template <class T>
T integer_power(T base, T exponent) {
  if constexpr (std::is_signed_v<T>) {
    if (exponent < 0) return base == 1 || base == -1 ? (exponent % 2 == 0 ? 1 : base) : 0;
  }
  uint64_t result = 1;
  for (auto factor = static_cast<uint64_t>(base); exponent != 0; exponent /= 2, factor *= factor) {
    if (exponent % 2 != 0) result *= factor;
  }
  return static_cast<T>(result);
}

/// Overflow wraps around, and nothing traps: division by zero gives 0.
template <ScalarOp kOp, class T>
T compute_integer(T a, T b) {
  using enum ScalarOp;
  const auto x = static_cast<uint64_t>(a);
  const auto y = static_cast<uint64_t>(b);
  const bool by_minus_one = std::is_signed_v<T> && b == static_cast<T>(-1);
  if constexpr (kOp == Neg) return static_cast<T>(-x);
  if constexpr (kOp == Abs) return a > 0 ? a : static_cast<T>(-x);
  if constexpr (kOp == Add) return static_cast<T>(x + y);
  if constexpr (kOp == Sub) return static_cast<T>(x - y);
  if constexpr (kOp == Mul) return static_cast<T>(x * y);
  if constexpr (kOp == Div) return b == 0 ? 0 : by_minus_one ? static_cast<T>(-x) : a / b;
  if constexpr (kOp == Remainder) return b == 0 || by_minus_one ? 0 : a % b;
  if constexpr (kOp == Pow) return integer_power(a, b);
  if constexpr (kOp == BitAnd) return a & b;
  if constexpr (kOp == BitOr) return a | b;
  if constexpr (kOp == BitXor) return a ^ b;
  if constexpr (kOp == ShiftLeft) return y < 64 ? static_cast<T>(x << y) : 0;
  if constexpr (kOp == ShiftRight) return y < 64 ? a >> y : a >> 63 >> 1;
  return a;
}

template <ScalarOp kOp, class T>
T compute_float(T a, T b) {
  using enum ScalarOp;
  if constexpr (kOp == Neg) return -a;
  if constexpr (kOp == Abs) return std::abs(a);
  if constexpr (kOp == Floor) return std::floor(a);
  if constexpr (kOp == Ceil) return std::ceil(a);
  if constexpr (kOp == Round) return std::nearbyint(a);
  if constexpr (kOp == Sqrt) return std::sqrt(a);
  if constexpr (kOp == Exp) return std::exp(a);
  if constexpr (kOp == Expm1) return std::expm1(a);
  if constexpr (kOp == Log) return std::log(a);
  if constexpr (kOp == Log1p) return std::log1p(a);
  if constexpr (kOp == Tanh) return std::tanh(a);
  if constexpr (kOp == Sigmoid) return 1 / (1 + std::exp(-a));
  if constexpr (kOp == Erf) return std::erf(a);
  if constexpr (kOp == Sin) return std::sin(a);
  if constexpr (kOp == Cos) return std::cos(a);
  if constexpr (kOp == Asin) return std::asin(a);
  if constexpr (kOp == Acos) return std::acos(a);
  if constexpr (kOp == Atan) return std::atan(a);
  if constexpr (kOp == Asinh) return std::asinh(a);
  if constexpr (kOp == Acosh) return std::acosh(a);
  if constexpr (kOp == Add) return a + b;
  if constexpr (kOp == Sub) return a - b;
  if constexpr (kOp == Mul) return a * b;
  if constexpr (kOp == Div) return a / b;
  if constexpr (kOp == Remainder) return std::fmod(a, b);
  if constexpr (kOp == Pow) return std::pow(a, b);
  return a;
}

template <ScalarOp kOp, class T>
T compute(T a, T b) {
  using enum ScalarOp;
  if constexpr (kOp == Relu) return std::max(a, T{0});
  if constexpr (kOp == Max) return std::isnan(b) ? b : std::max(a, b);
  if constexpr (kOp == Min) return std::isnan(b) ? b : std::min(a, b);
  if constexpr (std::is_integral_v<T>) {
    return compute_integer<kOp>(a, b);
  } else {
    return compute_float<kOp>(a, b);
  }
}

template <class T, ScalarOp kOp>
void apply(void* result, const Argument* operands, size_t count) {
  using enum ScalarOp;
  constexpr int kCount = ir::info(kOp).operands;
  auto* values = static_cast<T*>(result);
  auto* truths = static_cast<float*>(result);
  for (size_t i = 0; i < count; ++i) {
    const auto at = [&](int index) { return element<T>(operands[index % kCount], i); };
    if constexpr (kOp == Select) {
      values[i] = element<float>(operands[0], i) != 0 ? at(1) : at(2);
    } else if constexpr (kOp == Clamp) {
      values[i] = std::min(std::max(at(0), at(1)), at(2));
    } else if constexpr (ir::is_comparison(kOp)) {
      truths[i] = (kOp == Equal  ? at(0) == at(1)
                   : kOp == Less ? at(0) < at(1)
                                 : at(0) <= at(1))
                      ? 1
                      : 0;
    } else {
      values[i] = compute<kOp>(at(0), at(1));
    }
  }
}

template <class T>
constexpr std::array<TileFunction, std::size(ir::kScalarOps)> kPlain = {
#define ONNXGRAD_APPLY(name, operands, types) apply<T, ScalarOp::name>,
    ONNXGRAD_SCALAR_OPS(ONNXGRAD_APPLY)
#undef ONNXGRAD_APPLY
};

template <class From, class Via, class To>
void convert_tile(void* result, const Argument* operands, size_t count) {
  const Argument source = operands[0];
  for (size_t i = 0; i < count; ++i) {
    static_cast<To*>(result)[i] = static_cast<To>(convert<Via>(element<From>(source, i)));
  }
}

/// Double to float with round-to-odd, which avoids double rounding on the way to a narrow float. An
/// inexact result takes the neighbour whose last bit is 1. That is never a tie in a narrower type,
/// so rounding it again gives what a single rounding would.
void convert_to_odd(void* result, const Argument* operands, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const auto exact = element<double>(operands[0], i);
    const auto nearest = static_cast<float>(exact);
    const uint32_t towards_zero =
        std::bit_cast<uint32_t>(nearest) - (std::abs(nearest) > std::abs(exact) ? 1 : 0);
    static_cast<float*>(result)[i] =
        std::islessgreater(nearest, exact) ? std::bit_cast<float>(towards_zero | 1) : nearest;
  }
}

template <class T, ScalarOp kOp>
void accumulate(void* totals, const void* values, const Block& block) {
  const auto* value = static_cast<const T*>(values);
  for (int64_t row = 0; row < block.rows; ++row) {
    for (int64_t column = 0; column < block.columns; ++column) {
      T& total = static_cast<T*>(totals)[row * block.row_stride + column * block.column_stride];
      total = compute<kOp>(total, *value++);
    }
  }
}

/// A strided store of narrow floats. They are converted in vectors, and then scattered one by one.
void store_spaced(const Simd& simd, const float* values, int64_t count, DType dtype, void* target,
                  int64_t stride) {
  constexpr int64_t kPiece = 256;
  const auto store = [&]<class Stored>(Stored* elements) {
    for (int64_t done = 0; done < count; done += kPiece) {
      std::array<Stored, kPiece> stored;
      const int64_t length = std::min(count - done, kPiece);
      simd.store_run(values + done, length, dtype, stored.data());
      for (int64_t i = 0; i < length; ++i) elements[(done + i) * stride] = stored[i];
    }
  };
  size_of(dtype) == 2 ? store(static_cast<uint16_t*>(target))
                      : store(static_cast<uint8_t*>(target));
}

}  // namespace

TileFunction tile_function(const Simd& simd, ScalarOp op, DType lane) {
  const auto index = static_cast<size_t>(op);
  if (op == ScalarOp::Random) return simd.random;
  if (op == ScalarOp::Pow && lane == DType::Float32) return simd.power;
  return with_lane(lane, [&]<class T>(T) { return kPlain<T>[index]; });
}

TileFunction conversion(DType from, DType to) {
  if (to != DType::Bool && from == lane_of(to)) return nullptr;
  if (from == DType::Float64 && is_narrow(to)) return convert_to_odd;
  return with_lane(from, [&]<class From>(From) -> TileFunction {
    if (to == DType::Bool) return convert_tile<From, bool, float>;
    return with_lane(lane_of(to),
                     []<class To>(To) -> TileFunction { return convert_tile<From, To, To>; });
  });
}

Accumulate accumulator(const Simd& simd, Combiner combiner, DType lane) {
  if (combiner == Combiner::Sum && is_float(lane)) {
    return lane == DType::Float32 ? simd.sum_floats : simd.sum_doubles;
  }
  // A product reduction is not vectorized, since partial products may overflow where the one in
  // order does not.
  if (lane == DType::Float32 && combiner != Combiner::Product)
    return combiner == Combiner::Max ? simd.max_floats : simd.min_floats;
  return with_lane(lane, [&]<class T>(T) -> Accumulate {
    switch (combiner) {
      case Combiner::Max: return accumulate<T, ScalarOp::Max>;
      case Combiner::Min: return accumulate<T, ScalarOp::Min>;
      case Combiner::Product: return accumulate<T, ScalarOp::Mul>;
      default: return accumulate<T, ScalarOp::Add>;
    }
  });
}

void fill_neutral(Combiner combiner, DType lane, void* values, int64_t count) {
  with_lane(lane, [&]<class T>(T) {
    std::fill_n(static_cast<T*>(values), count, convert<T>(ir::neutral_element(combiner, lane)));
  });
}

void load_lanes(const Simd& simd, DType dtype, const void* source, const Block& block,
                void* values) {
  const DType lane = lane_of(dtype);
  if (lane == DType::Float32) {
    return simd.load_block(dtype, source, block, static_cast<float*>(values), block.columns);
  }
  for (int64_t row = 0; row < block.rows; ++row) {
    const void* start = advance(source, row * block.row_stride, size_of(dtype));
    const auto load = [&](auto* all) {
      all += row * block.columns;
      const bool repeats = block.column_stride == 0;
      load_elements(dtype, start, block.column_stride, repeats ? 1 : block.columns, all);
      if (repeats) std::fill_n(all + 1, block.columns - 1, *all);
    };
    lane == DType::Float64 ? load(static_cast<double*>(values))
                           : load(static_cast<int64_t*>(values));
  }
}

void store_lanes(const Simd& simd, const void* values, const Block& block, DType dtype,
                 void* target) {
  const Block joined = block.joined();
  const DType lane = lane_of(dtype);
  const size_t size = size_of(dtype);
  if (dtype == DType::Float32 && joined.column_stride == 1) {
    return simd.load_block(dtype, values, {joined.rows, joined.columns, joined.columns, 1},
                           static_cast<float*>(target), joined.row_stride);
  }
  for (int64_t row = 0; row < joined.rows; ++row) {
    void* start = advance(target, row * joined.row_stride, size);
    const int64_t first = row * joined.columns;
    const auto store = [&](const auto* all) {
      store_elements(all + first, joined.columns, dtype, start, joined.column_stride);
    };
    if (lane == DType::Float32 && joined.column_stride == 1) {
      simd.store_run(static_cast<const float*>(values) + first, joined.columns, dtype, start);
    } else if (is_narrow(dtype)) {
      store_spaced(simd, static_cast<const float*>(values) + first, joined.columns, dtype, start,
                   joined.column_stride);
    } else if (lane == DType::Float32) {
      store(static_cast<const float*>(values));
    } else if (lane == DType::Float64) {
      store(static_cast<const double*>(values));
    } else {
      store(static_cast<const int64_t*>(values));
    }
  }
}

}  // namespace onnxgrad::cpu
