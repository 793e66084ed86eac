// Partial vectors and elementary functions. Highway includes this once for each target.
#if defined(ONNXGRAD_VECTORS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXGRAD_VECTORS_INL
#undef ONNXGRAD_VECTORS_INL
#else
#define ONNXGRAD_VECTORS_INL
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstring>
#include <limits>

#include "cpu/fits.hpp"

#define ONNXGRAD_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace onnxgrad::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr hn::RebindToSigned<Floats> kIntegers;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);
constexpr bool kHasVectors = HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128;
constexpr bool kHasManyRegisters = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Vector splat(float value) { return hn::Set(kFloats, value); }

/// With `kPairs`, each element of `a` and `b` is a pair of bfloat16.
template <bool kPairs = false>
HWY_INLINE void multiply_add(Vector a, Vector b, Vector& sum) {
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
  // Highway lacks the first. With its own form of the second, sums move between registers.
  if constexpr (kPairs) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  } else {
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  }
#else
  sum = hn::MulAdd(a, b, sum);
#endif
}

/// Fewer than kLanes elements, in pieces of known sizes. A loop would become a slow call.
template <class T>
HWY_INLINE void copy_few(const T* source, int64_t count, T* target) {
#pragma GCC unroll 4
  for (int64_t piece = kLanes / 2; piece > 0; piece /= 2) {
    if ((count & piece) == 0) continue;
    std::memcpy(target, source, piece * sizeof(T));
    source += piece;
    target += piece;
  }
}

/// The first `count` lanes. The others are zero.
template <class D>
HWY_INLINE hn::Vec<D> load_part(D d, const hn::TFromD<D>* source, int64_t count) {
  if (count == static_cast<int64_t>(hn::MaxLanes(d))) return hn::LoadU(d, source);
#if HWY_MEM_OPS_MIGHT_FAULT
  hn::TFromD<D> lanes[kLanes] = {};
  copy_few(source, count, lanes);
  return hn::LoadU(d, lanes);
#else
  return hn::MaskedLoad(hn::FirstN(d, count), d, source);
#endif
}

template <class D>
HWY_INLINE void store_part(hn::Vec<D> value, D d, hn::TFromD<D>* target, int64_t count) {
  if (count == static_cast<int64_t>(hn::MaxLanes(d))) return hn::StoreU(value, d, target);
#if HWY_MEM_OPS_MIGHT_FAULT
  hn::TFromD<D> lanes[kLanes] = {};
  hn::StoreU(value, d, lanes);
  copy_few(lanes, count, target);
#else
  hn::BlendedStore(value, hn::FirstN(d, count), d, target);
#endif
}

HWY_INLINE Vector load(const float* source, int64_t count = kLanes) {
  return load_part(kFloats, source, count);
}
HWY_INLINE void store(Vector value, float* target, int64_t count = kLanes) {
  store_part(value, kFloats, target, count);
}

/// Bytes as numbers from 0 to 255.
HWY_INLINE Vector load_bytes(const uint8_t* source, int64_t count) {
  const hn::Rebind<uint8_t, Floats> bytes;
  return hn::ConvertTo(kFloats, hn::PromoteTo(kIntegers, load_part(bytes, source, count)));
}
HWY_INLINE void store_bytes(Vector value, uint8_t* target, int64_t count) {
  const hn::Rebind<uint8_t, Floats> bytes;
  store_part(hn::DemoteTo(bytes, hn::ConvertTo(kIntegers, value)), bytes, target, count);
}

/// Calls `visit(index, lanes)` over `count` elements. Only the last call may have fewer lanes.
template <int64_t kWidth = kLanes, class Visit>
HWY_INLINE void each_vector(int64_t count, const Visit& visit) {
  int64_t index = 0;
  for (; index + kWidth <= count; index += kWidth) visit(index, kWidth);
  if (index < count) visit(index, count - index);
}

HWY_INLINE void transpose_square([[maybe_unused]] Vector* square) {
#if HWY_TARGET != HWY_SCALAR
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Vector next[kLanes];
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      next[i] = hn::ConcatEven(kFloats, square[2 * i + 1], square[2 * i]);
      next[i + kLanes / 2] = hn::ConcatOdd(kFloats, square[2 * i + 1], square[2 * i]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
#endif
}

// Unlike Highway's own, these pass NaN on everywhere. x86 gives its second operand for a NaN.
template <class V>
HWY_INLINE V at_least(V x, V low) {
  if constexpr (HWY_ARCH_X86 && kHasVectors) return hn::Max(low, x);
  return hn::IfThenElse(hn::Lt(x, low), low, x);
}
template <class V>
HWY_INLINE V at_most(V x, V high) {
  if constexpr (HWY_ARCH_X86 && kHasVectors) return hn::Min(high, x);
  return hn::IfThenElse(hn::Gt(x, high), high, x);
}

template <class V>
HWY_INLINE V larger(V a, V b) {
  return hn::IfThenElse(hn::IsNaN(b), b, at_least(a, b));
}

template <size_t kCount>
HWY_INLINE Vector polynomial(Vector x, const std::array<float, kCount>& coefficients) {
  Vector total = splat(coefficients[0]);
#pragma GCC unroll 8
  for (size_t i = 1; i < kCount; ++i) total = hn::MulAdd(total, x, splat(coefficients[i]));
  return total;
}

HWY_INLINE Vector exp(Vector x) {
  x = at_most(at_least(x, splat(fit::kExpLowest)), splat(fit::kExpHighest));
  const Vector magic = splat(fit::kRounder);
  const Vector shifted = hn::MulAdd(x, splat(fit::kLog2E), magic);
  const Vector n = hn::Sub(shifted, magic);
  const Vector r = hn::MulAdd(n, splat(fit::kLn2Low), hn::MulAdd(n, splat(fit::kLn2High), x));
  const Vector power = polynomial(r, fit::kExp);
#if HWY_TARGET == HWY_AVX3
  return Vector{_mm512_scalef_ps(power.raw, n.raw)};
#else
  // 2^n can be out of range while the result is not, so it comes in two halves.
  const hn::RebindToUnsigned<Floats> words;
  const auto biased = hn::Sub(hn::BitCast(words, shifted), hn::Set(words, 0x4B400000 - 254));
  const auto half = hn::ShiftRight<1>(biased);
  return hn::Mul(hn::Mul(power, hn::BitCast(kFloats, hn::ShiftLeft<23>(half))),
                 hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::Sub(biased, half))));
#endif
}

HWY_INLINE Vector sigmoid(Vector x) {
  return hn::Div(splat(1), hn::Add(splat(1), exp(hn::Neg(x))));
}

HWY_INLINE Vector tanh(Vector x) {
  const Vector square = hn::Mul(x, x);
  const Vector near = polynomial(square, fit::kTanhNear);
  const Vector far = hn::Sub(splat(1), hn::Div(splat(2), hn::Add(exp(hn::Add(x, x)), splat(1))));
  return hn::IfThenElse(hn::Lt(square, splat(fit::kTanhSquareLimit)), hn::Mul(near, x), far);
}

HWY_INLINE Vector erf(Vector x) {
  const Vector size = at_most(hn::Abs(x), splat(4));
  const Vector near = polynomial(hn::Mul(x, x), fit::kErfNear);
  const Vector log_complement = polynomial(size, fit::kErfFar);
  const Vector far = hn::CopySign(hn::Sub(splat(1), exp(log_complement)), x);
  return hn::IfThenElse(hn::Lt(size, splat(1)), hn::Mul(near, x), far);
}

}  // namespace onnxgrad::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
