// Most tests stop at the first element that breaks the pattern, so they are cheap on learned
// tensors.
#include "onnx/parameters/constant_kinds.hpp"

#include <cmath>
#include <numbers>

#include "core/convert.hpp"
#include "core/shape.hpp"

namespace onnxgrad::onnx {
namespace {

double element(const Tensor& tensor, int64_t index) {
  double value = 0;
  load_elements(tensor.dtype(), advance(tensor.data(), index, size_of(tensor.dtype())), 1, 1,
                &value);
  return value;
}

template <class Test>
bool all_below(int64_t count, const Test& test) {
  for (int64_t index = 0; index < count; ++index) {
    if (!test(index)) return false;
  }
  return true;
}

/// Whether it starts as a falling geometric series, 1, r, r^2 and so on.
bool is_frequencies(const Tensor& tensor, double tolerance) {
  const double ratio = element(tensor, 1);
  return element(tensor, 0) == 1 && ratio > 0 && ratio < 0.95 &&
         all_below(std::min<int64_t>(tensor.size(), 8), [&](int64_t i) {
           return std::abs(element(tensor, i) / std::pow(ratio, i) - 1) < 10 * tolerance;
         });
}

/// Whether `test(rows, columns, at)` holds for the tensor or its transpose. Apart from axes of size
/// 1, it must be a matrix of at least 8 by 8.
template <class Test>
bool holds_either_way(const Tensor& tensor, const Test& test) {
  Shape sizes = tensor.shape();
  std::erase(sizes, 1);
  if (sizes.size() != 2 || std::ranges::min(sizes) < 8) return false;
  const auto at = [&](int64_t row, int64_t column) {
    return element(tensor, row * sizes[1] + column);
  };
  return test(sizes[0], sizes[1], at) ||
         test(sizes[1], sizes[0], [&](int64_t i, int64_t j) { return at(j, i); });
}

}  // namespace

bool is_uniform(const Tensor& tensor) {
  return all_below(tensor.size(),
                   [&](int64_t i) { return element(tensor, i) == element(tensor, 0); });
}

bool is_mask(const Tensor& tensor) {
  constexpr double kHugeNegative = -1e4;
  double other = 0;
  int64_t zeros = 0;
  const bool two_valued = all_below(tensor.size(), [&](int64_t i) {
    const double value = element(tensor, i);
    if (value == 0) ++zeros;
    if (other == 0) other = value;
    return value == 0 || value == other;
  });
  const bool is_matrix = tensor.rank() - std::ranges::count(tensor.shape(), 1) >= 2;
  return two_valued && (other <= kHugeNegative || (other != 0 && zeros > 0 && is_matrix));
}

bool is_repeated_row(const Tensor& tensor) {
  const int64_t width = tensor.shape().back();
  const auto repeats = [&](int64_t i) { return element(tensor, i + width) == element(tensor, i); };
  return tensor.rank() >= 3 && tensor.size() > width && all_below(tensor.size() - width, repeats) &&
         !is_uniform(tensor);
}

bool is_position_table(const Tensor& tensor) {
  // Loose, since a float32 table may have been rounded through a 16-bit type, as Whisper's has.
  constexpr double kTolerance = 2e-2;
  const auto longer = std::ranges::find_if(tensor.shape(), [](int64_t size) { return size > 1; });
  if (longer == tensor.shape().end() || *longer < 3) return false;
  const int64_t rows = std::min<int64_t>(*longer, 8);
  const int64_t columns = tensor.size() / *longer;
  if (columns == 1)
    return *longer > 3 && is_frequencies(tensor, is_narrow(tensor.dtype()) ? kTolerance : 1e-4);
  // Each column must be sin(w p) or cos(w p) over the positions p. It then starts at 0 or 1, and
  // x[p]^2 - x[p - 1] * x[p + 1] = sin(w)^2 for every p.
  bool moves = false;
  const bool waves = all_below(columns, [&](int64_t column) {
    const auto at = [&](int64_t row) { return element(tensor, row * columns + column); };
    const double first = at(0);
    const double sine_squared = first == 0 ? at(1) * at(1) : 1 - at(1) * at(1);
    moves = moves || (sine_squared > 0.01 && sine_squared < 0.999);
    const bool unit =
        first == 1 ||
        std::abs(at(2) * at(2) - 4 * sine_squared * (1 - sine_squared)) < 4 * kTolerance;
    return (first == 0 || first == 1) && unit && all_below(rows - 2, [&](int64_t row) {
             return std::abs(at(row + 1) * at(row + 1) - at(row) * at(row + 2) - sine_squared) <
                    kTolerance;
           });
  });
  return waves && moves;
}

bool is_fourier_basis(const Tensor& tensor) {
  const double tolerance = is_narrow(tensor.dtype()) ? 2e-2 : 1e-4;
  return holds_either_way(tensor, [&](int64_t /*bins*/, int64_t length, const auto& at) {
    // At sample t, a windowed DFT basis obeys x[k - 1] + x[k + 1] = 2 cos(2 pi t / length) x[k]
    // over the bins k. The first five bins are checked.
    double swing = 0;
    for (int64_t place = 0; place < length; ++place) {
      const double turn =
          2 * std::numbers::pi * static_cast<double>(place) / static_cast<double>(length);
      swing = std::max({swing, std::abs(at(1, place)), std::abs(at(3, place))});
      for (int64_t bin = 1; bin < 4; ++bin) {
        const double miss =
            at(bin - 1, place) + at(bin + 1, place) - 2 * std::cos(turn) * at(bin, place);
        if (!(std::abs(miss) <= tolerance * swing + 1e-9)) return false;
      }
    }
    return swing > 1e-6;
  });
}

bool is_narrowband(const Tensor& tensor) {
  const auto holds = [](int64_t filters, int64_t taps, const auto& at) {
    // For a wave of frequency w, x[t - 1] + x[t + 1] = 2 cos(w) x[t]. Fit that factor by least
    // squares for up to 32 filters, and sum the squared residuals in `missed`.
    double missed = 0, energy = 0;
    for (int64_t filter = 0; filter < filters; filter += ceil_div(filters, 32)) {
      double own = 0, across = 0, around = 0;
      for (int64_t tap = 1; tap + 1 < taps; ++tap) {
        const double x = at(filter, tap), neighbours = at(filter, tap - 1) + at(filter, tap + 1);
        own += x * x;
        across += x * neighbours;
        around += neighbours * neighbours;
      }
      missed += own > 0 ? around - across * across / own : 0;
      energy += own;
    }
    return taps >= 16 && missed < 0.25 * energy;  // White noise has missed = 2 * energy.
  };
  const bool is_one_filter = tensor.size() == tensor.shape().back();
  return !is_uniform(tensor) &&
         (is_one_filter
              ? holds(1, tensor.size(), [&](int64_t, int64_t tap) { return element(tensor, tap); })
              : holds_either_way(tensor, holds));
}

bool is_filter_bank(const Tensor& tensor) {
  return holds_either_way(tensor, [](int64_t bins, int64_t bands, const auto& at) {
    /// `first` is the previous bin's lowest band, and `shared` counts the bins that feed two bands.
    int64_t first = 0, shared = 0;
    for (int64_t bin = 0; bin < bins && bins > bands; ++bin) {
      for (int64_t band = 0, found = 0; band < bands; ++band) {
        if (at(bin, band) == 0) continue;
        if (at(bin, band) < 0 || band < first || (found > 0 && band > first + 1)) return false;
        if (found++ == 0) first = band;
        shared += band - first;
      }
    }
    return shared >= bands;
  });
}

std::optional<int64_t> only_zero_row(const Tensor& tensor) {
  if (tensor.rank() != 2 || tensor.shape()[0] < 3) return std::nullopt;
  const int64_t width = tensor.shape()[1];
  std::optional<int64_t> found;
  for (int64_t row = 0; row < tensor.shape()[0]; ++row) {
    if (!all_below(width, [&](int64_t i) { return element(tensor, row * width + i) == 0; }))
      continue;
    if (std::exchange(found, row)) return std::nullopt;
  }
  return found;
}

bool is_count(const Tensor& tensor) {
  return tensor.size() > 2 && all_below(tensor.size(), [&](int64_t i) {
           return element(tensor, i) == static_cast<double>(i);
         });
}

}  // namespace onnxgrad::onnx
