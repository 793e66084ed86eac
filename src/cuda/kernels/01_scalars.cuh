// Element types, and one device function for each ir::ScalarOp, under the same name. The files of
// this folder form the prelude of every generated kernel, which first defines Index, kWords and
// kJobs. They include nothing.
#define DEVICE __device__ __forceinline__

using Int64 = long long;
using UInt64 = unsigned long long;

template <class T>
constexpr bool kIsFloat = T(0.5) != T(0);
template <class T>
constexpr bool kIsSigned = T(-1) < T(0);

/// Float to integer conversion saturates, and NaN gives 0.
template <class To, class From>
DEVICE To convert(From x) {
  if constexpr (kIsFloat<From> && !kIsFloat<To>) {
    const From limit = 9223372036854775808.0;
    if (x > -limit && x < limit) return Int64(x);
    if (!kIsSigned<To> && x > 0 && x < 2 * limit) return UInt64(x);
    const UInt64 largest = ~UInt64(0) >> (kIsSigned<To> ? 1 : 0);
    return x > 0 ? largest : x < 0 ? ~largest : 0;
  } else {
    return To(x);
  }
}

/// Rounds to odd, so that a second rounding, to a smaller float type, gives what a single rounding
/// would.
DEVICE float to_odd(double x) {
  const auto nearest = float(x);
  const unsigned bits = __float_as_uint(nearest);
  if (nearest == x || x != x) return nearest;
  return __uint_as_float((bits - (fabs(double(nearest)) > fabs(x) ? 1 : 0)) | 1);
}

// An element type has a memory format, Stored, and a type to compute in, Lane.
template <class S, class L>
struct Plain {
  using Stored = S;
  using Lane = L;
  static DEVICE Lane read(Stored x) { return x; }
  static DEVICE Stored write(Lane x) { return Stored(x); }
};

struct Truth : Plain<unsigned char, float> {
  static DEVICE float read(Stored x) { return x != 0 ? 1.0F : 0.0F; }
  static DEVICE Stored write(float x) { return x != 0; }
};

/// An integer of under 8 bits, in a byte. kSign is its sign bit, or 0.
template <int kMask, int kSign>
struct Small : Plain<unsigned char, Int64> {
  static DEVICE Int64 read(Stored x) { return ((x & kMask) ^ kSign) - kSign; }
  static DEVICE Stored write(Int64 x) { return Stored(x & kMask); }
};

DEVICE float power_of_two(int exponent) { return __uint_as_float(unsigned(exponent + 127) << 23); }

/// A float of at most 16 bits, converted in software. The parameters are NarrowFormat's.
template <class S, int kMantissa, int kBias, int kSign, int kLargest, int kNan, bool kHasInfinity>
struct Narrow : Plain<S, float> {
  static DEVICE float read(S bits) {
    const int magnitude = bits & (kSign - 1);
    const float sign = (bits & kSign) != 0 ? -1.0F : 1.0F;
    if (kHasInfinity && magnitude == kLargest + 1) return sign * __uint_as_float(0x7F800000);
    if ((kNan != 0 && bits == kNan) || magnitude > kLargest) return __uint_as_float(0x7FC00000);
    const int exponent = magnitude >> kMantissa > 1 ? magnitude >> kMantissa : 1;
    return sign * float(magnitude - ((exponent - 1) << kMantissa)) *
           power_of_two(exponent - kBias - kMantissa);
  }
  static DEVICE S write(float x) {
    const int sign = __float_as_uint(x) >> 31 != 0 ? kSign : 0;
    if (x != x) return S(sign | kNan);
    const float size = fminf(fabsf(x), 1048576.0F);
    int exponent = int(__float_as_uint(size) >> 23) - 127 + kBias;
    if (exponent < 1) exponent = 1;
    int magnitude = ((exponent - 1) << kMantissa) +
                    int(rintf(size * power_of_two(kMantissa + kBias - exponent)));
    if (magnitude > kLargest) magnitude = kNan == 0 ? kLargest : kHasInfinity ? kLargest + 1 : kNan;
    return S(magnitude == 0 && kNan == kSign ? 0 : sign | magnitude);
  }
};

struct Half : Narrow<unsigned short, 10, 15, 0x8000, 0x7BFF, 0x7E00, true> {
#ifdef __CUDA_ARCH__
  static DEVICE float read(Stored bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
  static DEVICE Stored write(float x) {
    Stored bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
  }
#endif
  static DEVICE unsigned write_two(float low, float high) {
    return write(low) | unsigned(write(high)) << 16;
  }
};

/// bfloat16.
struct Brain : Plain<unsigned short, float> {
  static DEVICE float read(Stored bits) { return __uint_as_float(unsigned(bits) << 16); }
  static DEVICE unsigned write_two(float low, float high) {
#ifdef __CUDA_ARCH__
    unsigned bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
#else
    return to_bfloat16(low) | to_bfloat16(high) << 16;
#endif
  }
  /// The paired conversion is faster than the scalar one.
  static DEVICE Stored write(float x) { return Stored(write_two(x, 0)); }
};

template <class Type>
constexpr bool kIsBrain = false;
template <>
constexpr bool kIsBrain<Brain> = true;

/// FP8 E8M0, which holds only powers of two. Ties round up.
struct Exponent : Plain<unsigned char, float> {
  static DEVICE float read(Stored bits) {
    return __uint_as_float(bits == 0 ? 0x400000 : bits == 0xFF ? 0x7FC00000 : unsigned(bits) << 23);
  }
  static DEVICE Stored write(float x) {
    const unsigned bits = __float_as_uint(x);
    if (x == 0 || bits < 0x600000) return 0;
    return Stored(bits >= 0x7F400000 ? 0xFF : (bits + 0x400000) >> 23);
  }
};

template <class Type>
DEVICE typename Type::Lane rounded(typename Type::Lane x) {
  if constexpr (kIsBrain<Type>) return __uint_as_float(Brain::write_two(0, x));
  return Type::read(Type::write(x));
}

/// Stored as float32, but rounded to Type on each load.
template <class Type>
struct Rounding : Plain<float, float> {
  static DEVICE float read(float x) { return rounded<Type>(x); }
};

#define OF_FLOATS(Name, function)                       \
  DEVICE float Name(float x) { return function##f(x); } \
  DEVICE double Name(double x) { return function(x); }
OF_FLOATS(Abs, fabs)
OF_FLOATS(Floor, floor)
OF_FLOATS(Ceil, ceil)
OF_FLOATS(Round, rint)
OF_FLOATS(Sqrt, sqrt)
OF_FLOATS(Exp, exp)
OF_FLOATS(Expm1, expm1)
OF_FLOATS(Log, log)
OF_FLOATS(Log1p, log1p)
OF_FLOATS(Tanh, tanh)
OF_FLOATS(Erf, erf)
OF_FLOATS(Sin, sin)
OF_FLOATS(Cos, cos)
OF_FLOATS(Asin, asin)
OF_FLOATS(Acos, acos)
OF_FLOATS(Atan, atan)
OF_FLOATS(Asinh, asinh)
OF_FLOATS(Acosh, acosh)
DEVICE float Remainder(float a, float b) { return fmodf(a, b); }
DEVICE double Remainder(double a, double b) { return fmod(a, b); }
DEVICE float Pow(float a, float b) { return powf(a, b); }
DEVICE double Pow(double a, double b) { return pow(a, b); }

// Integers wrap, and nothing traps.
#define OF_TWO(Name, result) \
  template <class T>         \
  DEVICE T Name(T a, T b) {  \
    return result;           \
  }
OF_TWO(Add, kIsFloat<T> ? (a + b) : T(UInt64(a) + UInt64(b)))
OF_TWO(Sub, kIsFloat<T> ? (a - b) : T(UInt64(a) - UInt64(b)))
OF_TWO(Mul, kIsFloat<T> ? (a* b) : T(UInt64(a) * UInt64(b)))
OF_TWO(Div, kIsFloat<T> ? a / b : b == 0 ? T(0) : kIsSigned<T> && b == T(-1) ? Sub(T(0), a) : a / b)
OF_TWO(Remainder, b == 0 || (kIsSigned<T> && b == T(-1)) ? T(0) : a % b)
OF_TWO(Max, b != b || a < b ? b : a)
OF_TWO(Min, b != b || b < a ? b : a)
OF_TWO(BitAnd, (a & b))
OF_TWO(BitOr, (a | b))
OF_TWO(BitXor, (a ^ b))
OF_TWO(ShiftLeft, UInt64(b) < 64 ? T(UInt64(a) << b) : T(0))
OF_TWO(ShiftRight, UInt64(b) < 64 ? a >> b : a >> 63 >> 1)
OF_TWO(Replace, (void(a), b))

#define COMPARISON(Name, holds)   \
  template <class T>              \
  DEVICE float Name(T a, T b) {   \
    return (holds) ? 1.0F : 0.0F; \
  }
COMPARISON(Equal, a == b)
COMPARISON(Less, a < b)
COMPARISON(LessEqual, a <= b)

template <class T>
DEVICE T Neg(T x) {
  return kIsFloat<T> ? -x : Sub(T(0), x);
}
template <class T>
DEVICE T Abs(T x) {
  return x > 0 ? x : Neg(x);
}
template <class T>
DEVICE T Relu(T x) {
  return Max(x, T(0));
}
template <class T>
DEVICE T Sigmoid(T x) {
  return 1 / (1 + Exp(-x));
}
template <class T>
DEVICE T Pow(T base, T exponent) {
  if (kIsSigned<T> && Int64(exponent) < 0)
    return base == 1 || base == T(-1) ? (exponent % 2 == 0 ? 1 : base) : 0;
  T result = 1;
  for (; exponent != 0; exponent /= 2, base = Mul(base, base)) {
    if (exponent % 2 != 0) result = Mul(result, base);
  }
  return result;
}
template <class T>
DEVICE T Clamp(T x, T low, T high) {
  x = x < low ? low : x;
  return high < x ? high : x;
}
template <class T>
DEVICE T Select(float condition, T a, T b) {
  return condition != 0 ? a : b;
}
/// SplitMix64, as on the CPU.
DEVICE float Random(UInt64 key, UInt64 counter) {
  UInt64 bits = key + (counter + 1) * 0x9E3779B97F4A7C15U;
  for (int round = 0; round < 2; ++round) {
    bits ^= bits >> (round == 0 ? 30 : 27);
    bits *= round == 0 ? 0xBF58476D1CE4E5B9U : 0x94D049BB133111EBU;
  }
  return float(int((bits ^ bits >> 31) >> 40)) * power_of_two(-24);
}
