// Cooley and Tukey's algorithm, for any length.
#include "graph/builders/fourier.hpp"

#include <cmath>
#include <numbers>

#include "core/fail.hpp"
#include "graph/builders.hpp"

namespace onnxgrad::ir {
namespace {

constexpr int64_t kLargestRadix = 32, kLongestDirect = 128, kLargestPrime = 8192;

/// Element [j, k] is the `j * k`th power of the `n`th root of unity.
Complex roots(Value like, int64_t rows, int64_t columns, int64_t n, bool inverse) {
  std::vector<double> cosines, sines;
  for (int64_t i = 0; i < rows * columns; ++i) {
    const int64_t power = i / columns * (i % columns) % n;
    const double angle =
        (inverse ? 2 : -2) * std::numbers::pi * static_cast<double>(power) / static_cast<double>(n);
    const auto exact = [&](double x) { return 4 * power % n == 0 ? std::round(x) : x; };
    cosines.push_back(exact(std::cos(angle)));
    sines.push_back(exact(std::sin(angle)));
  }
  const auto constant = [&](const std::vector<double>& values) {
    return like.graph().constant(Tensor::from({rows, columns}, values).astype(like.dtype()));
  };
  return {constant(cosines), constant(sines)};
}

template <class Multiply>
Complex times(const Complex& a, const Complex& b, const Multiply& multiply) {
  if (!a.imaginary) return {multiply(a.real, b.real), multiply(a.real, b.imaginary)};
  return {multiply(a.real, b.real) - multiply(a.imaginary, b.imaginary),
          multiply(a.real, b.imaginary) + multiply(a.imaginary, b.real)};
}

template <class View>
Complex viewed(const Complex& x, const View& view) {
  return {view(x.real), x.imaginary ? view(x.imaginary) : Value()};
}

/// The radix for length `n`: its largest factor up to kLargestRadix, or else its smallest factor.
/// Matmuls with tiny matrices are slow, so a split never has radix > n / radix. It returns `n` for
/// a direct DFT.
int64_t radix_of(int64_t n) {
  if (n <= kLongestDirect) return n;
  for (int64_t factor = kLargestRadix; factor > 1; --factor) {
    if (n % factor == 0 && factor * factor <= n) return factor;
  }
  for (int64_t factor = kLargestRadix; factor * factor <= n; ++factor) {
    if (n % factor == 0) return factor;
  }
  return n;
}

}  // namespace

Complex fourier_transform(const Complex& x, bool inverse) {
  const int64_t n = x.real.size(-1), radix = radix_of(n);
  if (radix > kLargestPrime)
    fail("a length with a prime factor over {} is not supported", kLargestPrime);
  if (radix == n)
    return times(x, roots(x.real, n, n, n, inverse), [](Value a, Value b) { return matmul(a, b); });
  const Complex columns =
      viewed(x, [&](Value each) { return transpose_matrix(split_axis(each, -1, radix)); });
  const Complex turned =
      times(fourier_transform(columns, inverse), roots(x.real, n / radix, radix, n, inverse),
            [](Value a, Value b) { return a * b; });
  return viewed(fourier_transform(viewed(turned, transpose_matrix), inverse),
                [](Value each) { return join_axes(transpose_matrix(each), -2); });
}

}  // namespace onnxgrad::ir
