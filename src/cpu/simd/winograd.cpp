// The transforms of Winograd convolution, F(4x4, 3x3) and F(4, 3), vectorized across channels
// (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016). In 1-D,
// y = A^T ((G w) * (B^T x)). Each struct below applies one matrix along one axis: FromImage is B^T,
// FromWeight is G, and ToResult is A^T. The weight gradient uses the transposes of the last two.
#include "cpu/simd/targets.hpp"

#define HWY_TARGET_INCLUDE "cpu/simd/winograd.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/narrow-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace onnxgrad::cpu::HWY_NAMESPACE {

// The interpolation points are 0, a, -a, b, -b and infinity. These values of a and b give several
// times less rounding error than the usual 1 and 2.
constexpr float kA = 0.625F, kB = 1.5F, kAA = kA * kA, kBB = kB * kB;
// One over the denominators of the Lagrange polynomials for 0, a and b.
constexpr float kAtZero = 1 / (kAA * kBB);
constexpr float kAtA = 1 / (2 * kAA * (kAA - kBB)), kAtB = 1 / (2 * kBB * (kBB - kAA));

HWY_INLINE Vector times(float factor, Vector x) { return hn::Mul(splat(factor), x); }
HWY_INLINE Vector times(float factor, Vector x, Vector plus) {
  return hn::MulAdd(splat(factor), x, plus);
}

/// y[0] = even + point * odd and y[1] = even - point * odd: a polynomial at a point and at its
/// negative.
HWY_INLINE void both_signs(float point, Vector even, Vector odd, Vector* y) {
  y[0] = times(point, odd, even);
  y[1] = hn::NegMulAdd(splat(point), odd, even);
}

struct FromImage {
  static constexpr int kFrom = 6, kTo = 6;
  static HWY_INLINE void along(const Vector* x, Vector* y) {
    y[0] = times(kAA * kBB, x[0], times(-kAA - kBB, x[2], x[4]));
    both_signs(kA, times(-kBB, x[2], x[4]), times(-kBB, x[1], x[3]), y + 1);
    both_signs(kB, times(-kAA, x[2], x[4]), times(-kAA, x[1], x[3]), y + 3);
    y[5] = times(kAA * kBB, x[1], times(-kAA - kBB, x[3], x[5]));
  }
};

struct FromWeight {
  static constexpr int kFrom = 3, kTo = 6;
  static HWY_INLINE void along(const Vector* x, Vector* y) {
    y[0] = times(kAtZero, x[0]);
    both_signs(kAtA * kA, times(kAtA, times(kAA, x[2], x[0])), x[1], y + 1);
    both_signs(kAtB * kB, times(kAtB, times(kBB, x[2], x[0])), x[1], y + 3);
    y[5] = x[2];
  }
};

struct ToResult {
  static constexpr int kFrom = 6, kTo = 4;
  static HWY_INLINE void along(const Vector* x, Vector* y) {
    const Vector even_a = hn::Add(x[1], x[2]), odd_a = hn::Sub(x[1], x[2]);
    const Vector even_b = hn::Add(x[3], x[4]), odd_b = hn::Sub(x[3], x[4]);
    y[0] = hn::Add(hn::Add(even_a, even_b), x[0]);
    y[1] = times(kA, odd_a, times(kB, odd_b));
    y[2] = times(kAA, even_a, times(kBB, even_b));
    y[3] = times(kAA * kA, odd_a, times(kBB * kB, odd_b, x[5]));
  }
};

/// The transpose of ToResult.
struct FromGradient {
  static constexpr int kFrom = 4, kTo = 6;
  static HWY_INLINE void along(const Vector* x, Vector* y) {
    y[0] = x[0];
    both_signs(kA, times(kAA, x[2], x[0]), times(kAA, x[3], x[1]), y + 1);
    both_signs(kB, times(kBB, x[2], x[0]), times(kBB, x[3], x[1]), y + 3);
    y[5] = x[3];
  }
};

/// The transpose of FromWeight.
struct ToWeight {
  static constexpr int kFrom = 6, kTo = 3;
  static HWY_INLINE void along(const Vector* x, Vector* y) {
    const Vector even_a = times(kAtA, hn::Add(x[1], x[2]));
    const Vector even_b = times(kAtB, hn::Add(x[3], x[4]));
    y[0] = times(kAtZero, x[0], hn::Add(even_a, even_b));
    y[1] = times(kAtA * kA, hn::Sub(x[1], x[2]), times(kAtB * kB, hn::Sub(x[3], x[4])));
    y[2] = times(kAA, even_a, times(kBB, even_b, x[5]));
  }
};

/// The 2-D transform: applies Rule down the columns of a tile, and then along its rows.
template <class Rule, class Read, class Write>
HWY_INLINE void on_both_axes(const Read& read, const Write& write) {
  Vector half[Rule::kTo][Rule::kFrom];
  Vector x[Rule::kFrom], y[Rule::kTo];
#pragma GCC unroll 6
  for (int column = 0; column < Rule::kFrom; ++column) {
#pragma GCC unroll 6
    for (int row = 0; row < Rule::kFrom; ++row) x[row] = read(row * Rule::kFrom + column);
    Rule::along(x, y);
#pragma GCC unroll 6
    for (int row = 0; row < Rule::kTo; ++row) half[row][column] = y[row];
  }
#pragma GCC unroll 6
  for (int row = 0; row < Rule::kTo; ++row) {
    Rule::along(half[row], y);
#pragma GCC unroll 6
    for (int column = 0; column < Rule::kTo; ++column) write(row * Rule::kTo + column, y[column]);
  }
}

template <class Rule, int kAxes, class Read, class Write>
HWY_INLINE void transform(const Read& read, const Write& write) {
  if constexpr (kAxes == 2) return on_both_axes<Rule>(read, write);
  Vector x[Rule::kFrom], y[Rule::kTo];
#pragma GCC unroll 6
  for (int i = 0; i < Rule::kFrom; ++i) x[i] = read(i);
  Rule::along(x, y);
#pragma GCC unroll 6
  for (int i = 0; i < Rule::kTo; ++i) write(i, y[i]);
}

template <class Rule, int kAxes>
void to_planes(const void* const* pixels, bool are_bf16, int64_t count, float* planes,
               int64_t stride) {
  const auto with = [&](const auto& read) ONNXGRAD_LAMBDA {
    for (int64_t i = 0; i < count; i += kLanes) {
      transform<Rule, kAxes>([&](int at) ONNXGRAD_LAMBDA { return read(pixels[at], i); },
                             [&](int at, Vector value)
                                 ONNXGRAD_LAMBDA { store(value, planes + at * stride + i); });
    }
  };
  if (are_bf16) {
    with([](const void* pixel, int64_t i) ONNXGRAD_LAMBDA {
      return from_bfloat16(hn::LoadU(kHalves, static_cast<const uint16_t*>(pixel) + i));
    });
  } else {
    with([](const void* pixel, int64_t i)
             ONNXGRAD_LAMBDA { return load(static_cast<const float*>(pixel) + i); });
  }
}

template <class Rule, int kAxes>
void from_planes(const float* planes, int64_t stride, int64_t count, float* const* pixels) {
  for (int64_t i = 0; i < count; i += kLanes) {
    transform<Rule, kAxes>([&](int at) ONNXGRAD_LAMBDA { return load(planes + at * stride + i); },
                           [&](int at, Vector value)
                               ONNXGRAD_LAMBDA { store(value, pixels[at] + i); });
  }
}

template <int kAxes>
constexpr WinogradTransforms kTransforms{
    to_planes<FromImage, kAxes>, to_planes<FromWeight, kAxes>, to_planes<FromGradient, kAxes>,
    from_planes<ToResult, kAxes>, from_planes<ToWeight, kAxes>};

void fill_winograd(Simd& simd) { simd.winograd = {kTransforms<1>, kTransforms<2>}; }

}  // namespace onnxgrad::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
const onnxgrad::cpu::Fillers onnxgrad::cpu::kWinograd = ONNXGRAD_FOR_EACH_ISA(fill_winograd);
#endif
