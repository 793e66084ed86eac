// Vector conversions between float32 and the narrow floats: bf16, fp16 and float8. It is included
// once for each Highway target.
#if defined(ONNXGRAD_NARROW_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXGRAD_NARROW_INL
#undef ONNXGRAD_NARROW_INL
#else
#define ONNXGRAD_NARROW_INL
#endif

#include "core/narrow.hpp"
#include "cpu/simd/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace onnxgrad::cpu::HWY_NAMESPACE {

using Bits = hn::Vec<hn::RebindToSigned<Floats>>;
constexpr hn::Rebind<uint16_t, Floats> kHalves;
using Halves = hn::Vec<hn::Rebind<uint16_t, Floats>>;

HWY_INLINE Bits bits(int value) { return hn::Set(kIntegers, value); }

/// The vector form of decode_narrow (core/narrow.hpp), for any format but bf16.
HWY_INLINE Vector decode(const NarrowFormat format, Bits code) {
  const Bits magnitude = hn::And(code, bits(format.sign - 1));
  const Bits steps =
      hn::Max(hn::Sub(hn::ShiftRightSame(magnitude, format.mantissa_bits), bits(1)), bits(0));
  const Bits significand = hn::Sub(magnitude, hn::ShiftLeftSame(steps, format.mantissa_bits));
  const Bits unit =
      hn::ShiftLeft<23>(hn::Add(steps, bits(128 - format.bias - format.mantissa_bits)));
  Bits value = hn::BitCast(
      kIntegers, hn::Mul(hn::ConvertTo(kFloats, significand), hn::BitCast(kFloats, unit)));
  const auto nan = hn::Or(hn::Eq(code, bits(format.nan)),
                          hn::Gt(magnitude, bits(format.largest + (format.has_infinity ? 1 : 0))));
  value = hn::IfThenElse(hn::Gt(magnitude, bits(format.largest)), bits(0x7F800000), value);
  value = hn::IfThenElse(nan, bits(0x7FC00000), value);
  const Bits sign =
      hn::IfThenZeroElse(hn::Eq(code, magnitude), bits(std::numeric_limits<int>::min()));
  return hn::BitCast(kFloats, hn::Or(value, sign));
}

/// The vector form of encode_narrow, for any format but bf16.
HWY_INLINE Bits encode(const NarrowFormat format, Vector x) {
  const Vector size = at_most(hn::Abs(x), splat(0x1p20F));
  const Bits lowest = bits(128 - format.bias);
  const Bits exponent = hn::Max(hn::ShiftRight<23>(hn::BitCast(kIntegers, size)), lowest);
  // Adding this rounds to the format's last place, and leaves the significand in the low bits.
  const Bits magic = hn::ShiftLeft<23>(hn::Add(exponent, bits(23 - format.mantissa_bits)));
  const Bits significand =
      hn::Sub(hn::BitCast(kIntegers, hn::Add(size, hn::BitCast(kFloats, magic))), magic);
  Bits code =
      hn::Add(hn::ShiftLeftSame(hn::Sub(exponent, lowest), format.mantissa_bits), significand);
  code = hn::IfThenElse(hn::Gt(code, bits(format.largest)),
                        bits(format.has_infinity ? format.largest + 1 : format.nan), code);
  code = hn::IfThenElse(hn::RebindMask(kIntegers, hn::IsNaN(x)), bits(format.nan), code);
  const Bits sign = hn::And(hn::BroadcastSignBit(hn::BitCast(kIntegers, x)), bits(format.sign));
  if (format.has_negative_zero()) return hn::Or(code, sign);
  return hn::IfThenZeroElse(hn::Eq(code, bits(0)), hn::Or(code, sign));
}

// Highway's portable fp16 conversions truncate, so those targets use `encode` and `decode`.
#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
constexpr hn::Rebind<hwy::float16_t, Floats> kFloat16s;
HWY_INLINE Vector from_float16(Halves x) {
  return hn::PromoteTo(kFloats, hn::BitCast(kFloat16s, x));
}
HWY_INLINE Halves to_float16(Vector x) { return hn::BitCast(kHalves, hn::DemoteTo(kFloat16s, x)); }
#else
HWY_INLINE Vector from_float16(Halves x) {
  return decode(format_of(DType::Float16), hn::PromoteTo(kIntegers, x));
}
HWY_INLINE Halves to_float16(Vector x) {
  return hn::DemoteTo(kHalves, encode(format_of(DType::Float16), x));
}
#endif

HWY_INLINE Vector nearest_float16(Vector x) { return from_float16(to_float16(x)); }

/// Rounds to the nearest bf16, with ties to even, and returns it as a float32. A NaN stays a NaN.
HWY_INLINE Vector nearest_bfloat16(Vector x) {
  const auto word = hn::BitCast(kWords, x);
  const auto odd = hn::And(hn::ShiftRight<16>(word), hn::Set(kWords, 1));
  const auto rounded = hn::Add(hn::Add(word, odd), hn::Set(kWords, 0x7FFF));
  return hn::IfThenElse(hn::IsNaN(x), hn::BitCast(kFloats, bits(0x7FC00000)),
                        hn::BitCast(kFloats, hn::And(rounded, hn::Set(kWords, 0xFFFF0000))));
}

HWY_INLINE Vector from_bfloat16(Halves x) {
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::PromoteTo(kWords, x)));
}
HWY_INLINE Halves to_bfloat16(Vector x) {
  const auto high = hn::ShiftRight<16>(hn::BitCast(kWords, nearest_bfloat16(x)));
  return hn::DemoteTo(kHalves, hn::BitCast(kIntegers, high));
}

#if HWY_TARGET == HWY_AVX3
// Rounds two vectors to 32 bf16, with `first` in the lower half. This needs AVX512-BF16. It is
// assembly because Highway lacks the instruction, and the intrinsic would need a target of its own.
HWY_INLINE __m512i to_halves(Vector first, Vector second) {
  __m512i halves;
  asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(halves) : "v"(second.raw), "v"(first.raw));
  return halves;
}
/// Loads up to 16 elements from each of two addresses, as 32 bf16. Missing ones are zero.
HWY_INLINE __m512i halves_of(const float* first, int64_t count, const float* second,
                             int64_t other_count) {
  return to_halves(load(first, count), load(second, other_count));
}
HWY_INLINE __m512i halves_of(const uint16_t* first, int64_t count, const uint16_t* second,
                             int64_t other_count) {
  return _mm512_inserti64x4(_mm512_castsi256_si512(load_part(kHalves, first, count).raw),
                            load_part(kHalves, second, other_count).raw, 1);
}

/// Like `halves_of`, but interleaved: lane i holds the pair (first[i], second[i]).
HWY_INLINE Vector pairs_of(const float* first, int64_t count, const float* second,
                           int64_t other_count) {
  const auto in_turns = hn::Add(hn::Mul(hn::Iota(kIntegers, 0), bits(0x10001)), bits(16 << 16));
  const __m512i halves = halves_of(first, count, second, other_count);
  return Vector{_mm512_castsi512_ps(_mm512_permutexvar_epi16(in_turns.raw, halves))};
}
HWY_INLINE Vector pairs_of(const uint16_t* first, int64_t count, const uint16_t* second,
                           int64_t other_count) {
  return hn::Or(hn::BitCast(kFloats, hn::PromoteTo(kIntegers, load_part(kHalves, first, count))),
                from_bfloat16(load_part(kHalves, second, other_count)));
}
#endif

}  // namespace onnxgrad::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
