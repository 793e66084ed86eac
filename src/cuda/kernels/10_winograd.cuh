// The transforms of Winograd's F(4x4, 3x3), with a thread for each tile and channel. The
// interpolation points are the CPU's: 0, a, -a, b, -b and infinity. Each rule is a constant matrix
// [kTo, kFrom].

constexpr float kPointA = 0.625F, kPointB = 1.5F;
DEVICE constexpr float point(int i) {
  return i == 0 ? 0 : (i < 3 ? kPointA : kPointB) * (i % 2 == 1 ? 1 : -1);
}
/// The square of the other pair's points.
DEVICE constexpr float other_square(int i) { return i < 3 ? kPointB * kPointB : kPointA * kPointA; }

/// Evaluates a polynomial at the points. With 4 terms this is the usual matrix A. With 3 it is G,
/// for weights, which includes the denominators of the Lagrange polynomials.
template <int kTerms>
struct Evaluation {
  static constexpr int kFrom = kTerms, kTo = 6;
  static DEVICE constexpr float at(int i, int j) {
    if (i == 5) return j == kTerms - 1 ? 1 : 0;
    const float p = point(i), power = j == 0 ? 1 : j == 1 ? p : j == 2 ? p * p : p * p * p;
    if (kTerms == 4) return power;
    return power /
           (i == 0 ? other_square(1) * other_square(3) : 2 * p * p * (p * p - other_square(i)));
  }
};

/// The input transform B^T: the coefficients of the Lagrange polynomials' numerators.
struct FromImage {
  static constexpr int kFrom = 6, kTo = 6;
  static DEVICE constexpr float at(int i, int j) {
    if (i % 5 != 0)
      return j % 5 == 0 ? 0 : (j % 2 == 1 ? point(i) : 1) * (j < 3 ? -other_square(i) : 1);
    const int power = j - i / 5;
    return power == 0   ? other_square(1) * other_square(3)
           : power == 2 ? -other_square(1) - other_square(3)
           : power == 4 ? 1
                        : 0;
  }
};

template <class Rule>
struct Transposed {
  static constexpr int kFrom = Rule::kTo, kTo = Rule::kFrom;
  static DEVICE constexpr float at(int i, int j) { return Rule::at(j, i); }
};

/// A tile whose elements lie in separate planes, `pitch` apart.
template <class Values>
struct InPlanes {
  Values values;
  Index pitch;

  template <int kSide>
  DEVICE float get(int y, int x) const {
    return values[(y * kSide + x) * pitch];
  }
  template <int kSide>
  DEVICE void set(int y, int x, float value) const {
    values.set((y * kSide + x) * pitch, value);
  }
};

template <class Values>
DEVICE InPlanes<Values> in_planes(Index index, Values values, Index pitch) {
  return {values.from(index), pitch};
}

/// A tile of an NHWC image. Outside the image, it reads zeros and writes nothing.
template <class Values>
struct InImage {
  Values values;
  Index top, left, height, width, channels;

  DEVICE bool has(int y, int x) const {
    return top + y >= 0 && top + y < height && left + x >= 0 && left + x < width;
  }
  DEVICE Index place(int y, int x) const { return ((top + y) * width + left + x) * channels; }
  template <int kSide>
  DEVICE float get(int y, int x) const {
    return has(y, x) ? values[place(y, x)] : 0;
  }
  template <int kSide>
  DEVICE void set(int y, int x, float value) const {
    if (has(y, x)) values.set(place(y, x), value);
  }
};

/// `index` runs over [samples, tiles down, tiles across, channels], and then over empty tiles.
template <class Values>
DEVICE InImage<Values> in_image(Index index, Values values, Divisor down, Divisor across,
                                Divisor channels, Index samples, Index height, Index width,
                                Index pad_top, Index pad_left) {
  const Index channel = channels.split(index), x = across.split(index), y = down.split(index);
  return {values.from(Min(index, samples - 1) * height * width * channels.size + channel),
          4 * y - pad_top,
          4 * x - pad_left,
          index < samples ? height : 0,
          width,
          channels.size};
}

template <class Rule>
DEVICE float weigh(int i, const float (&terms)[Rule::kFrom]) {
  float total = -0.0F;
  UNROLLED(j, Rule::kFrom) {
    if (Rule::at(i, j) != 0) total = fmaf(Rule::at(i, j), terms[j], total);
  }
  return total;
}

/// target = R * source * R^T, where R is the rule's matrix.
template <class Rule, class Source, class Target>
DEVICE void transform(Source source, Target target) {
  float given[Rule::kFrom][Rule::kFrom], half[Rule::kTo][Rule::kFrom];
  UNROLLED(y, Rule::kFrom)
  UNROLLED(x, Rule::kFrom) given[y][x] = source.template get<Rule::kFrom>(y, x);
  UNROLLED(y, Rule::kFrom) UNROLLED(x, Rule::kTo) half[x][y] = weigh<Rule>(x, given[y]);
  UNROLLED(y, Rule::kTo)
  UNROLLED(x, Rule::kTo) target.template set<Rule::kTo>(y, x, weigh<Rule>(y, half[x]));
}
