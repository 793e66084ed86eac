// Vector loops that expressions run on whole tiles, outside register programs: pow, random numbers,
// and reductions (sum, sum of squares, max and min), some of which accumulate floats in double.
#include <bit>
#include <numbers>

#include "core/random.hpp"
#include "cpu/simd/targets.hpp"

#define HWY_TARGET_INCLUDE "cpu/simd/tiles.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace onnxgrad::cpu::HWY_NAMESPACE {

/// pow(x, y) = 2^(y * log2(x)) for floats. It works in double, so that a result that a float can
/// hold comes out exact. Special cases, and results near the ends of the range, go to std::pow.
void power(void* result, const Argument* operands, size_t count) {
  constexpr hn::ScalableTag<double> kWide;
  constexpr hn::RebindToUnsigned<decltype(kWide)> kBits;
  constexpr hn::Rebind<float, decltype(kWide)> kNarrow;
  constexpr size_t kWidth = hn::MaxLanes(kWide);
  constexpr double kLn2 = std::numbers::ln2, kRound = 0x1.8p52 + 1023;
  constexpr auto kRootOfHalf = std::bit_cast<uint64_t>(std::numbers::sqrt2 / 2);
  const auto real = [&](double value) ONNXGRAD_LAMBDA { return hn::Set(kWide, value); };
  const auto whole = [&](uint64_t value) ONNXGRAD_LAMBDA { return hn::Set(kBits, value); };
  for (size_t i = 0; i < count; i += kWidth) {
    const auto* bases = static_cast<const float*>(operands[0].data) + (i & operands[0].mask);
    const auto* exponents = static_cast<const float*>(operands[1].data) + (i & operands[1].mask);
    const auto x = hn::PromoteTo(kWide, hn::LoadU(kNarrow, bases));
    // x = 2^n * m, and log(m) = 2 * atanh(s).
    const auto moved =
        hn::Add(hn::BitCast(kBits, x), whole(std::bit_cast<uint64_t>(1.0) - kRootOfHalf));
    const auto n = hn::Sub(hn::Or(hn::BitCast(kWide, hn::ShiftRight<52>(moved)), real(0x1.8p52)),
                           real(kRound));
    const auto m =
        hn::BitCast(kWide, hn::Add(hn::And(moved, whole(~0ULL >> 12)), whole(kRootOfHalf)));
    const auto s = hn::Div(hn::Sub(m, real(1)), hn::Add(m, real(1)));
    auto series = real(2 / kLn2 / 13);
#pragma GCC unroll 6
    for (int degree = 11; degree > 0; degree -= 2)
      series = hn::MulAdd(series, hn::Mul(s, s), real(2 / kLn2 / degree));
    const auto doublings =
        hn::Mul(hn::MulAdd(series, s, n), hn::PromoteTo(kWide, hn::LoadU(kNarrow, exponents)));
    const auto rounded = hn::Add(doublings, real(kRound));
    const auto rest = hn::Mul(hn::Sub(doublings, hn::Sub(rounded, real(kRound))), real(kLn2));
    double term = 1.0 / 362880;
    series = real(term);
#pragma GCC unroll 9
    for (int degree = 9; degree > 0; --degree)
      series = hn::MulAdd(series, rest, real(term *= degree));
    const auto scale = hn::BitCast(kWide, hn::ShiftLeft<52>(hn::BitCast(kBits, rounded)));
    const auto is_usual = hn::And(hn::And(hn::Gt(x, real(0)), hn::Lt(x, real(kInfinity))),
                                  hn::Lt(hn::Abs(doublings), real(126)));
    float values[kWidth];
    hn::StoreU(hn::DemoteTo(kNarrow, hn::IfThenElseZero(is_usual, hn::Mul(series, scale))), kNarrow,
               values);
    if (!hn::AllTrue(kWide, is_usual)) {
      for (size_t lane = 0; lane < kWidth; ++lane) {
        if (values[lane] == 0) values[lane] = std::pow(bases[lane], exponents[lane]);
      }
    }
    std::memcpy(static_cast<float*>(result) + i, values, sizeof values);
  }
}

/// Uniform numbers in [0, 1), from the top 24 bits of random_bits(key, counter). The compiler
/// vectorizes the first loop on targets with a 64-bit multiply.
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

/// The same numbers as `random`, for evenly spaced counters, so that SplitMix64's state advances by
/// an addition.
void draw(uint64_t key, int64_t first, const Block& block, float* uniform) {
  // Highway cannot multiply 64-bit lanes, so this uses the compiler's vector extension.
  constexpr int64_t kWidth = std::max<int64_t>(kLanes / 2, 1);
  using States [[gnu::vector_size(8 * kWidth)]] = uint64_t;
  const auto [rows, columns, row_stride, stride] = block;
  const uint64_t step = kWidth * stride * kRandomStep;
  States start, states;
  for (int64_t i = 0; i < kWidth; ++i) start[i] = key + (first + i * stride + 1) * kRandomStep;
  const auto next_words = [&]() ONNXGRAD_LAMBDA {
    States bits = states;
    states += step;
    scramble(bits);
#if HWY_TARGET == HWY_SCALAR
    return hn::Set(kWords, static_cast<uint32_t>(bits[0] >> 32));
#else
    hn::Vec<decltype(kWords)> words;
    std::memcpy(static_cast<void*>(&words), &bits, sizeof bits);
    return words;
#endif
  };
  const auto next = [&]() ONNXGRAD_LAMBDA {
    auto highest = next_words();
#if HWY_TARGET != HWY_SCALAR
    highest = hn::ConcatOdd(kWords, next_words(), highest);
#endif
    const auto number = hn::BitCast(kIntegers, hn::ShiftRight<8>(highest));
    return times(hn::ConvertTo(kFloats, number), splat(0x1p-24F));
  };
  for (int64_t row = 0; row < rows; ++row, start += row_stride * kRandomStep, uniform += columns) {
    states = start;
    int64_t i = 0;
    for (; i + kLanes < columns; i += 2 * kLanes) {
      const Vector a = next(), b = next();
      store(a, uniform + i);
      store(b, uniform + i + kLanes);
    }
    if (i < columns) store(next(), uniform + i);
  }
}

enum class Fold : uint8_t { Sum, SumOfSquares, Maximum, Minimum };

template <Fold kFold, class V>
HWY_INLINE V fold_in(V total, V term) {
  if constexpr (kFold == Fold::Maximum) return larger(total, term);
  if constexpr (kFold == Fold::Minimum) return hn::Neg(larger(hn::Neg(total), hn::Neg(term)));
  // The square of a float is exact as a double, so fusing changes nothing.
  return kFold == Fold::Sum ? hn::Add(total, term) : hn::MulAdd(term, term, total);
}

template <class D, class Term>
HWY_INLINE hn::Vec<D> load_terms(D d, const Term* terms, int64_t count) {
  if constexpr (std::is_same_v<Term, hn::TFromD<D>>) {
    return load_part(d, terms, count);
  } else {
    return hn::PromoteTo(d, load_part(hn::Rebind<Term, D>(), terms, count));
  }
}

/// Reduces one contiguous row into `total`.
template <Fold kFold, class Total, class Term>
HWY_INLINE Total fold_row(Total total, const Term* terms, int64_t columns) {
  const hn::ScalableTag<Total> d;
  constexpr int64_t kWidth = hn::MaxLanes(d);
  constexpr Fold kJoin = kFold == Fold::SumOfSquares ? Fold::Sum : kFold;
  const auto neutral = hn::Set(d, kJoin == Fold::Sum       ? 0
                                  : kFold == Fold::Maximum ? -kInfinity
                                                           : kInfinity);
  auto a = neutral, b = neutral, c = neutral, e = neutral;  // Four, to hide the latency.
  each_vector<kWidth>(columns, [&](int64_t i, int64_t count) ONNXGRAD_LAMBDA {
    auto term = load_terms(d, terms + i, count);
    if (count < kWidth) term = hn::IfThenElse(hn::FirstN(d, count), term, neutral);
    const auto next = fold_in<kFold>(a, term);
    a = b, b = c, c = e, e = next;
  });
  const auto all = fold_in<kJoin>(fold_in<kJoin>(a, b), fold_in<kJoin>(c, e));
  if constexpr (kJoin != Fold::Sum) {
    const auto found = fold_in<kFold>(all, hn::Set(d, total));
    if (!hn::AllFalse(d, hn::IsNaN(found))) return std::numeric_limits<Total>::quiet_NaN();
    return hn::GetLane(kFold == Fold::Maximum ? hn::MaxOfLanes(d, found)
                                              : hn::MinOfLanes(d, found));
  }
  return total + hn::GetLane(hn::SumOfLanes(d, all));
}

/// Reduces each row of 2 to 4 terms into one of the contiguous `totals`, a vector of rows at a
/// time.
template <Fold kFold>
void fold_short_rows(float* totals, const float* terms, int64_t rows, int64_t columns) {
  each_vector(rows, [&](int64_t row, int64_t count) ONNXGRAD_LAMBDA {
    const float* own = terms + row * columns;
    float padded[4 * kLanes];
    if (count < kLanes) {
      std::fill(std::copy_n(own, count * columns, padded), std::end(padded), 0.0F);
      own = padded;
    }
    Vector a, b, c, e;
    if (columns == 2) {
      hn::LoadInterleaved2(kFloats, own, a, b);
    } else if (columns == 3) {
      hn::LoadInterleaved3(kFloats, own, a, b, c);
      a = fold_in<kFold>(a, c);
    } else {
      hn::LoadInterleaved4(kFloats, own, a, b, c, e);
      a = fold_in<kFold>(a, c), b = fold_in<kFold>(b, e);
    }
    store(fold_in<kFold>(load(totals + row, count), fold_in<kFold>(a, b)), totals + row, count);
  });
}

/// An Accumulate function. Rows are added strictly in order, so that a sum does not depend on how
/// its rows are divided among calls.
template <Fold kFold, class Total, class Term = Total>
void fold(void* sums, const void* values, const Block& block) {
  const hn::ScalableTag<Total> d;
  constexpr int64_t kWidth = hn::MaxLanes(d);
  auto* totals = static_cast<Total*>(sums);
  const auto* terms = static_cast<const Term*>(values);
  const int64_t rows = block.rows, columns = block.columns, stride = block.row_stride;
  if (block.column_stride == 0) {
    if constexpr (std::is_same_v<Total, float>) {
      if (stride == 1 && columns >= 2 && columns <= 4)
        return fold_short_rows<kFold>(totals, terms, rows, columns);
    }
    for (int64_t row = 0; row < rows; ++row, terms += columns, totals += stride) {
      *totals = fold_row<kFold>(*totals, terms, columns);
    }
    return;
  }
  const int64_t together = stride == 0 ? rows : 1;
  for (int64_t row = 0; row < rows; row += together, totals += stride, terms += columns) {
    int64_t first = 0;
    for (; first + 4 * kWidth <= columns; first += 4 * kWidth) {
      hn::Vec<decltype(d)> four[4];
      for (int i = 0; i < 4; ++i) four[i] = hn::LoadU(d, totals + first + i * kWidth);
      for (int64_t j = 0; j < together; ++j) {
        for (int i = 0; i < 4; ++i) {
          four[i] = fold_in<kFold>(four[i],
                                   load_terms(d, terms + j * columns + first + i * kWidth, kWidth));
        }
      }
      for (int i = 0; i < 4; ++i) hn::StoreU(four[i], d, totals + first + i * kWidth);
    }
    each_vector<kWidth>(columns - first, [&](int64_t i, int64_t count) ONNXGRAD_LAMBDA {
      auto total = load_part(d, totals + first + i, count);
      for (int64_t j = 0; j < together; ++j) {
        total = fold_in<kFold>(total, load_terms(d, terms + j * columns + first + i, count));
      }
      store_part(total, d, totals + first + i, count);
    });
  }
}

void fill_tiles(Simd& simd) {
  simd.power = power;
  simd.random = random;
  simd.draw = draw;
  simd.sum_floats = fold<Fold::Sum, float>;
  simd.max_floats = fold<Fold::Maximum, float>;
  simd.min_floats = fold<Fold::Minimum, float>;
  simd.sum_doubles = fold<Fold::Sum, double>;
  simd.sum_widened = fold<Fold::Sum, double, float>;
  simd.sum_widened_squares = fold<Fold::SumOfSquares, double, float>;
}

}  // namespace onnxgrad::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
const onnxgrad::cpu::Fillers onnxgrad::cpu::kTiles = ONNXGRAD_FOR_EACH_ISA(fill_tiles);
#endif
