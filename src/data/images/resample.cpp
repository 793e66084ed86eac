// A separable filter: a vertical pass, and then a horizontal one, for each output row.
#include "data/images/resample.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>

#include "onnx/lower/ops/interpolation.hpp"

namespace onnxgrad::data {
namespace {

using Pixel [[gnu::vector_size(16), gnu::aligned(4), gnu::may_alias]] = float;

/// Resampling weights for one axis. Output pixel i is the weighted mean of `taps` input pixels,
/// from firsts[i] on.
struct Filter {
  Filter(Extent part, int64_t before, int64_t after, bool is_cubic) {
    const double size = static_cast<double>(before);
    const double step = part.length * size / static_cast<double>(after);
    const double unit = std::max(step, 1.0), reach = is_cubic ? 2 * unit : unit;
    taps = std::min(static_cast<int64_t>(std::ceil(2 * reach)), before);
    for (int64_t i = 0; i < after; ++i) {
      const double centre = part.start * size + (static_cast<double>(i) + 0.5) * step - 0.5;
      const int64_t first =
          std::clamp<int64_t>(std::lround(std::floor(centre - reach)) + 1, 0, before - taps);
      const auto weight = [&](int64_t tap) {
        const double distance = std::abs(static_cast<double>(first + tap) - centre) / unit;
        if (!is_cubic) return std::max(1 - distance, 0.0);
        constexpr double kSharpness = -0.5;  // As in Pillow.
        return distance < 1 ? onnx::near_cubic(distance, kSharpness)
                            : onnx::far_cubic(std::min(distance, 2.0), kSharpness);
      };
      double total = 0;
      for (int64_t tap = 0; tap < taps; ++tap) total += weight(tap);
      for (int64_t tap = 0; tap < taps; ++tap)
        weights.push_back(static_cast<float>(weight(tap) / total));
      firsts.push_back(first);
    }
  }

  int64_t taps;
  std::vector<int64_t> firsts;
  std::vector<float> weights;
};

/// An axis of the stored image, and where it goes in the result. Rotations and flips only change
/// `part`, `start` and `stride`.
struct StoredAxis {
  Extent part;
  int64_t size, start, stride;  // In the result.

  void reverse_result() {
    start += (size - 1) * stride;
    stride = -stride;
  }
  void reverse() {
    part.start = 1 - part.start - part.length;
    reverse_result();
  }
};

template <class T>
void add_scaled(const T* __restrict source, float weight, int64_t count, float* __restrict sums) {
  for (int64_t i = 0; i < count; ++i) sums[i] += weight * static_cast<float>(source[i]);
}

}  // namespace

std::vector<float> resample(const Image& image, Extent rows, Extent columns, int64_t height,
                            int64_t width, bool mirror, bool is_bicubic) {
  StoredAxis down{rows, height, 0, width}, across{columns, width, 0, 1};
  if (mirror) across.reverse_result();
  const int turn = (image.orientation - 1) % 4;
  if (turn == 1 || turn == 2) across.reverse();
  if (turn >= 2) down.reverse();
  if (image.orientation > 4) std::swap(down, across);

  const Filter vertical(down.part, image.height, down.size, is_bicubic),
      horizontal(across.part, image.width, across.size, is_bicubic);
  const int64_t left = horizontal.firsts.front();
  const int64_t count = (horizontal.firsts.back() + horizontal.taps - left) * Image::kChannels;
  std::vector<float> result(height * width * 4), line(count);
  for (int64_t y = 0; y < down.size; ++y) {
    float* const sums = line.data();
    std::fill_n(sums, count, 0.0F);
    for (int64_t tap = 0; tap < vertical.taps; ++tap) {
      const float weight = vertical.weights[y * vertical.taps + tap];
      const int64_t start = ((vertical.firsts[y] + tap) * image.width + left) * Image::kChannels;
      image.pixels.empty() ? add_scaled(&image.deep_pixels[start], weight / 257, count, sums)
                           : add_scaled(&image.pixels[start], weight, count, sums);
    }
    auto* const target =
        reinterpret_cast<Pixel*>(result.data()) + down.start + y * down.stride + across.start;
    for (int64_t x = 0; x < across.size; ++x) {
      const Pixel* source = reinterpret_cast<const Pixel*>(sums) + (horizontal.firsts[x] - left);
      Pixel sum{};
      for (int64_t tap = 0; tap < horizontal.taps; ++tap)
        sum += horizontal.weights[x * horizontal.taps + tap] * source[tap];
      target[x * across.stride] = sum;
    }
  }
  for (float& value : std::span(result).first(is_bicubic ? result.size() : 0))
    value = std::clamp(value, 0.0F, 255.0F);
  return result;
}

}  // namespace onnxgrad::data
