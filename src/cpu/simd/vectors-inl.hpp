// Helpers for all vector loops: short names for Highway's types, loads and stores of partial
// vectors, a transpose in registers, and exp, log and the like. It is included once for each
// target, which is why its include guard toggles.
#if defined(ONNXGRAD_VECTORS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXGRAD_VECTORS_INL
#undef ONNXGRAD_VECTORS_INL
#else
#define ONNXGRAD_VECTORS_INL
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

/// A lambda that uses vectors needs the target's attributes, and must be inlined.
#define ONNXGRAD_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace onnxgrad::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr hn::RebindToSigned<Floats> kIntegers;
constexpr hn::Rebind<uint8_t, Floats> kBytes;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);
constexpr bool kHasVectors = HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128;
constexpr bool kHasManyRegisters = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON;  // 32, not 16.
constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Vector splat(float value) { return hn::Set(kFloats, value); }

/// sum += a * b. With `kPairs`, each lane of `a` and `b` is a pair of bf16, and their dot product
/// is added.
template <bool kPairs = false>
HWY_INLINE void multiply_add(Vector a, Vector b, Vector& sum) {
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
  // This is assembly because Highway lacks vdpbf16ps, and with its MulAdd the compiler moves
  // accumulators between registers. `sum` is copied first, since an array element as an asm operand
  // can force the whole array into memory.
  auto raw = sum.raw;
  if constexpr (kPairs) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
  } else {
    asm("vfmadd231ps %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
  }
  sum.raw = raw;
#else
  sum = hn::MulAdd(a, b, sum);
#endif
}

/// An optimization barrier. It keeps the compiler from precomputing addresses from `value`, for
/// which it has too few registers.
template <class T>
HWY_INLINE void conceal(T& value) {
  asm("" : "+r"(value));
}

/// Copies fewer than kLanes elements, in pieces whose sizes are constant powers of two. The
/// compiler would turn a plain loop into a slow library call.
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

/// Loads the first `count` lanes, and zeroes the others.
template <class D>
HWY_INLINE hn::Vec<D> load_part(D d, const hn::TFromD<D>* source, int64_t count) {
  if (count == static_cast<int64_t>(hn::MaxLanes(d))) return hn::LoadU(d, source);
#if HWY_MEM_OPS_MIGHT_FAULT
  // Prefer a masked load: a vector load of what was just stored in pieces stalls on those stores.
  if constexpr (HWY_TARGET == HWY_AVX2 && sizeof *source >= 4)
    return hn::MaskedLoad(hn::FirstN(d, count), d, source);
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

HWY_INLINE auto load_bytes(const uint8_t* source, int64_t count) {
  return hn::PromoteTo(kIntegers, load_part(kBytes, source, count));
}
HWY_INLINE void store_bytes(hn::Vec<decltype(kIntegers)> numbers, uint8_t* target, int64_t count) {
  store_part(hn::DemoteTo(kBytes, numbers), kBytes, target, count);
}

/// Calls `visit(index, lanes)` over `count` elements. Only the last call may have fewer lanes.
template <int64_t kWidth = kLanes, class Visit>
HWY_INLINE void each_vector(int64_t count, const Visit& visit) {
  int64_t index = 0;
  for (; index + kWidth <= count; index += kWidth) visit(index, kWidth);
  if (index < count) visit(index, count - index);
}

/// Transposes kLanes x kLanes floats in registers. `read(i)` gives row i, and `write(i, vector)`
/// gets column i.
template <class Read, class Write>
HWY_INLINE void transpose_square(const Read& read, const Write& write) {
  Vector square[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) square[i] = read(i);
#if HWY_TARGET != HWY_SCALAR
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Vector next[kLanes];
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      const Vector a = square[2 * i], b = square[2 * i + 1];
#if HWY_TARGET == HWY_AVX2
      // Shuffles across the 128-bit halves are slow, so only the last round uses them.
      next[i].raw = round < 4 ? _mm256_shuffle_ps(a.raw, b.raw, 0x88)
                              : _mm256_permute2f128_ps(a.raw, b.raw, 0x20);
      next[i + 4].raw = round < 4 ? _mm256_shuffle_ps(a.raw, b.raw, 0xDD)
                                  : _mm256_permute2f128_ps(a.raw, b.raw, 0x31);
#else
      next[i] = hn::ConcatEven(kFloats, b, a);
      next[i + kLanes / 2] = hn::ConcatOdd(kFloats, b, a);
#endif
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
#endif
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) write(i, square[i]);
}

// max(x, low) and min(x, high). Unlike Highway's Max and Min, they propagate a NaN in `x` on every
// target. The x86 instructions return their second operand if either is NaN.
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

/// max(a, b), which is NaN if either is.
template <class V>
HWY_INLINE V larger(V a, V b) {
  return hn::IfThenElse(hn::IsNaN(b), b, at_least(a, b));
}

// The operations that elementary-inl.hpp is written in. A "word" is a lane's bits as a uint32.
constexpr hn::RebindToUnsigned<Floats> kWords;
HWY_INLINE auto words_of(Vector x) { return hn::BitCast(kWords, x); }
HWY_INLINE Vector word(uint32_t bits) { return hn::BitCast(kFloats, hn::Set(kWords, bits)); }
HWY_INLINE Vector plus(Vector a, Vector b) { return hn::Add(a, b); }
HWY_INLINE Vector minus(Vector a, Vector b) { return hn::Sub(a, b); }
HWY_INLINE Vector times(Vector a, Vector b) { return hn::Mul(a, b); }
HWY_INLINE Vector over(Vector a, Vector b) { return hn::Div(a, b); }
HWY_INLINE Vector root(Vector x) { return hn::Sqrt(x); }
HWY_INLINE Vector mul_add(Vector a, Vector b, Vector c) { return hn::MulAdd(a, b, c); }
HWY_INLINE Vector bit_and(Vector a, Vector b) { return hn::And(a, b); }
HWY_INLINE Vector bit_or(Vector a, Vector b) { return hn::Or(a, b); }
HWY_INLINE Vector bit_xor(Vector a, Vector b) { return hn::Xor(a, b); }
HWY_INLINE hn::Mask<Floats> less(Vector a, Vector b) { return hn::Lt(a, b); }
HWY_INLINE hn::Mask<Floats> equal(Vector a, Vector b) { return hn::Eq(a, b); }
HWY_INLINE Vector choose(hn::Mask<Floats> mask, Vector if_so, Vector if_not) {
  return hn::IfThenElse(mask, if_so, if_not);
}
HWY_INLINE Vector add_words(Vector a, Vector b) {
  return hn::BitCast(kFloats, hn::Add(words_of(a), words_of(b)));
}
HWY_INLINE Vector sub_words(Vector a, Vector b) {
  return hn::BitCast(kFloats, hn::Sub(words_of(a), words_of(b)));
}
template <int kBits>
HWY_INLINE Vector shift_left(Vector x) {
  return hn::BitCast(kFloats, hn::ShiftLeft<kBits>(words_of(x)));
}
template <int kBits>
HWY_INLINE Vector shift_right(Vector x) {
  return hn::BitCast(kFloats, hn::ShiftRight<kBits>(words_of(x)));
}
constexpr bool can_scale() { return HWY_TARGET == HWY_AVX3; }
/// x * 2^n. Call it only if can_scale().
HWY_INLINE Vector scaled(Vector x, [[maybe_unused]] Vector n) {
#if HWY_TARGET == HWY_AVX3
  x.raw = _mm512_scalef_ps(x.raw, n.raw);
#endif
  return x;
}

#define ONNXGRAD_ELEMENTARY HWY_INLINE
#include "cpu/expression/elementary-inl.hpp"
#undef ONNXGRAD_ELEMENTARY

}  // namespace onnxgrad::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
