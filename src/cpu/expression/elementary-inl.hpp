// exp, log, tanh, erf and other elementary functions on float32 vectors. They are written once and
// included twice, by simd/vectors-inl.hpp for compiled loops and by vector_ir.cpp for the JIT, so
// that both give the same bits. The includer defines Vector, ONNXGRAD_ELEMENTARY, and the
// operations used here. Polynomials are minimax fits, with coefficients from the highest degree
// down.

// Adding 1.5 * 2^23 rounds a float to an integer, and leaves that integer in the low mantissa bits.
static constexpr float kRounder = 0x1.8p23F;
static constexpr uint32_t kSignBit = 0x80000000;

template <class... Lower>
ONNXGRAD_ELEMENTARY Vector polynomial(Vector x, float highest, Lower... lower) {
  Vector total = splat(highest);
  ((total = mul_add(total, x, splat(lower))), ...);
  return total;
}

/// abs(x).
ONNXGRAD_ELEMENTARY Vector magnitude(Vector x) { return bit_and(x, word(~kSignBit)); }
ONNXGRAD_ELEMENTARY Vector negated(Vector x) { return bit_xor(x, word(kSignBit)); }
/// copysign(value, x), for a `value` that is not negative wherever `x` is positive.
ONNXGRAD_ELEMENTARY Vector signed_as(Vector value, Vector x) {
  return bit_or(value, bit_and(x, word(kSignBit)));
}

// Like kRounder, but the low bits get n + 127, so that shifting them left by 23 gives 2^n.
static constexpr float kBiasedRounder = kRounder + 127;

/// The range reduction for exp: x = n * ln(2) + rest, with |rest| <= ln(2) / 2.
struct ExpReduction {
  Vector n, rounded, rest;  // `rounded` is n + kBiasedRounder.
};

/// ln(2) is subtracted in two parts for precision (Cody-Waite).
ONNXGRAD_ELEMENTARY ExpReduction reduce_for_exp(Vector x) {
  const Vector rounded = mul_add(x, splat(1.44269504F), splat(kBiasedRounder));
  const Vector n = minus(rounded, splat(kBiasedRounder));
  return {n, rounded, mul_add(n, splat(2.12194440e-4F), mul_add(n, splat(-0.693359375F), x))};
}

/// Clamps an argument of exp. exp(89) already overflows to infinity.
ONNXGRAD_ELEMENTARY Vector short_of_overflow(Vector x, float lowest) {
  return at_most(at_least(x, splat(lowest)), splat(89));
}

ONNXGRAD_ELEMENTARY Vector exp_of_rest(Vector rest) {
  return polynomial(rest, 1.393365035e-3F, 8.363180122e-3F, 4.166646491e-2F, 1.666657698e-1F, 0.5F,
                    1.0F, 1.0F);
}

ONNXGRAD_ELEMENTARY Vector exp(Vector x) {
  const ExpReduction split = reduce_for_exp(short_of_overflow(x, -104));
  const Vector power = exp_of_rest(split.rest);
  if (can_scale()) return scaled(power, split.n);
  // 2^n can be out of range while the result is not, so it is applied as two factors.
  const Vector biased = sub_words(split.rounded, splat(kRounder - 127));
  const Vector half = shift_right<1>(biased);
  return times(times(power, shift_left<23>(half)), shift_left<23>(sub_words(biased, half)));
}

/// A cheaper exp(x) for x <= 0, as in softmax. A denormal result may be flushed to zero.
ONNXGRAD_ELEMENTARY Vector decay(Vector x) {
  const ExpReduction split = reduce_for_exp(at_least(x, splat(-88)));
  return times(exp_of_rest(split.rest), shift_left<23>(split.rounded));
}

ONNXGRAD_ELEMENTARY Vector expm1(Vector x) {
  const ExpReduction split = reduce_for_exp(short_of_overflow(x, -20));
  const Vector tail = polynomial(split.rest, 1.387138618e-3F, 8.366478607e-3F, 4.166743159e-2F,
                                 1.666654497e-1F, 4.999999702e-1F);
  const Vector near = mul_add(times(tail, split.rest), split.rest, split.rest);
  // 2^(n - 1), which unlike 2^n is always in range.
  const Vector scale = shift_left<23>(sub_words(split.rounded, word(1)));
  const Vector half = mul_add(scale, near, minus(scale, splat(0.5F)));
  return signed_as(plus(half, half), x);
}

ONNXGRAD_ELEMENTARY Vector sigmoid(Vector x) {
  // 1 / (1 + exp(-x)). If 2^n overflows this gives zero, where the exact result is a denormal.
  const ExpReduction split = reduce_for_exp(short_of_overflow(negated(x), -88));
  return over(splat(1), mul_add(exp_of_rest(split.rest), shift_left<23>(split.rounded), splat(1)));
}

/// 1 - 2^(a * b), for a * b in [-126, 0].
ONNXGRAD_ELEMENTARY Vector saturation(Vector a, Vector b) {
  const Vector rounded = mul_add(a, b, splat(kBiasedRounder));
  const Vector rest = mul_add(a, b, minus(splat(kBiasedRounder), rounded));
  const Vector slope = polynomial(rest, -1.538208162e-4F, -1.338739647e-3F, -9.618310258e-3F,
                                  -5.550367385e-2F, -2.402264923e-1F, -6.931471825e-1F);
  const Vector scale = shift_left<23>(rounded);
  return mul_add(times(slope, rest), scale, minus(splat(1), scale));
}

/// tanh(|x|) = s / (2 - s), where s = 1 - exp(-2 |x|). The constant is -2 / ln(2).
ONNXGRAD_ELEMENTARY Vector tanh(Vector x) {
  const Vector share = saturation(at_most(magnitude(x), splat(10)), splat(-2.88539008F));
  return signed_as(over(share, minus(splat(2), share)), x);
}

/// erf(|x|) = 1 - 2^(|x| * p(|x|)), for a fitted polynomial p.
ONNXGRAD_ELEMENTARY Vector erf(Vector x) {
  const Vector size = at_most(magnitude(x), splat(4));
  const Vector rate =
      polynomial(size, -5.975327804e-5F, 5.573504022e-4F, -1.828160021e-3F, -2.651174145e-4F,
                 2.785221115e-2F, -1.483215690e-1F, -9.184446931e-1F, -1.627907038F);
  return signed_as(saturation(rate, size), x);
}

/// `log(x) + small`.
ONNXGRAD_ELEMENTARY Vector log_plus(Vector x, Vector small) {
  // Write x = 2^n * (1 + rest), with 1 + rest between sqrt(1/2) and sqrt(2).
  constexpr uint32_t kRootOfHalf = 0x3F3504F3;
  const Vector moved = add_words(x, word(0x3F800000 - kRootOfHalf));
  const Vector n = minus(bit_or(shift_right<23>(moved), splat(0x1p23F)), splat(0x1p23F + 127));
  const Vector rest = minus(add_words(bit_and(moved, word(0x7FFFFF)), word(kRootOfHalf)), splat(1));
  const Vector tail =
      polynomial(rest, 8.742360026e-2F, -1.431079656e-1F, 1.491659731e-1F, -1.656992137e-1F,
                 1.996216029e-1F, -2.500178814e-1F, 3.333394825e-1F, -4.999999106e-1F);
  const Vector low = mul_add(times(tail, rest), rest, mul_add(n, splat(-2.12194440e-4F), small));
  const Vector value = mul_add(n, splat(0.693359375F), plus(low, rest));
  const Vector positive = choose(less(x, splat(INFINITY)), value, x);
  const Vector edge = choose(equal(x, splat(0)), splat(-INFINITY), splat(NAN));
  return choose(less(splat(0), x), positive, edge);
}

ONNXGRAD_ELEMENTARY Vector log(Vector x) { return log_plus(x, splat(0)); }

/// log(1 + x), corrected to first order for what the addition rounds away.
ONNXGRAD_ELEMENTARY Vector log1p(Vector x) {
  const Vector total = plus(x, splat(1));
  const Vector lost = minus(x, minus(total, splat(1)));
  return signed_as(log_plus(total, over(lost, total)), x);
}

/// Ties go to even.
ONNXGRAD_ELEMENTARY Vector nearest_integer(Vector x) {
  const Vector size = magnitude(x), whole = splat(0x1p23F);
  return choose(less(size, whole), signed_as(minus(plus(size, whole), whole), x), x);
}

/// atan2(rise, run), where neither is negative.
ONNXGRAD_ELEMENTARY Vector angle(Vector rise, Vector run) {
  const auto is_steep = less(run, rise);
  const Vector slope = over(choose(is_steep, run, rise), choose(is_steep, rise, run));
  const Vector square = times(slope, slope);
  const Vector tail =
      polynomial(square, 2.920681145e-3F, -1.636788808e-2F, 4.321179911e-2F, -7.552209496e-2F,
                 1.066600233e-1F, -1.421105415e-1F, 1.999377310e-1F, -3.333315253e-1F);
  const Vector flat = mul_add(times(tail, square), slope, slope);
  return choose(is_steep, minus(splat(1.57079633F), flat), flat);
}

ONNXGRAD_ELEMENTARY Vector atan(Vector x) { return signed_as(angle(magnitude(x), splat(1)), x); }

ONNXGRAD_ELEMENTARY Vector asin(Vector x) {
  const Vector run = root(times(minus(splat(1), x), plus(splat(1), x)));
  return signed_as(angle(magnitude(x), run), x);
}

ONNXGRAD_ELEMENTARY Vector acos(Vector x) {
  const Vector half = angle(root(minus(splat(1), x)), root(plus(splat(1), x)));
  return plus(half, half);
}
