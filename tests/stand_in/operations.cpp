// Convolution and attention, written for plainness.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "dnn.hpp"

namespace stand_in {
namespace {

int64_t product(const std::vector<int64_t>& shape, size_t first = 0) {
  return std::accumulate(shape.begin() + static_cast<ptrdiff_t>(first), shape.end(), int64_t{1},
                         std::multiplies<>());
}

/// For each tap and position of the output, the position of the image that it reads, or -1.
std::vector<int64_t> positions_read(const Window& window, const std::vector<Strided>& tensors) {
  const int64_t taps = product(tensors[1].shape, 2), outputs = product(tensors[2].shape, 2);
  std::vector<int64_t> all(taps * outputs);
  for (int64_t i = 0; i < taps * outputs; ++i) {
    int64_t tap = i / outputs, output = i % outputs;
    for (size_t axis = window.pads.size(); axis-- > 0 && all[i] >= 0;) {
      const auto take = [&](int64_t& number, int tensor) {
        return std::exchange(number, number / tensors[tensor].shape[axis + 2]) %
               tensors[tensor].shape[axis + 2];
      };
      const int64_t at = take(output, 2) * window.strides[axis] +
                         take(tap, 1) * window.dilations[axis] - window.pads[axis];
      all[i] = at < 0 || at >= tensors[0].shape[axis + 2]
                   ? -1
                   : all[i] + at * product(tensors[0].shape, axis + 3);
    }
  }
  return all;
}

std::vector<float> flipped(const float* matrix, int64_t rows, int64_t columns) {
  std::vector<float> result(rows * columns);
  for (int64_t i = 0; i < rows * columns; ++i) result[i % columns * rows + i / columns] = matrix[i];
  return result;
}

}  // namespace

void convolve(const Window& window, const std::vector<Strided>& tensors, int written, bool tf32) {
  std::vector<float> result(product(tensors[written].shape));
  tensors[written].write(result);  // So any overlap with what is read shows.
  std::vector<float> image = tensors[0].read(tf32), weight = tensors[1].read(tf32),
                     output = tensors[2].read(tf32);
  const std::vector<int64_t> read = positions_read(window, tensors);
  const int64_t channels = tensors[1].shape[1], groups = tensors[0].shape[1] / channels;
  const int64_t filters = tensors[1].shape[0] / groups, depth = product(tensors[1].shape, 1);
  const int64_t inputs = product(tensors[0].shape, 2), outputs = product(tensors[2].shape, 2);
  for (int64_t part = 0; part < tensors[0].shape[0] * groups; ++part) {
    float* const x = &image[part * channels * inputs];
    float* const w = &weight[part % groups * filters * depth];
    float* const y = &output[part * filters * outputs];
    std::vector<float> patches(depth * outputs);
    if (written == 0)
      multiply(flipped(w, filters, depth).data(), y, patches.data(), depth, filters, outputs);
    for (int64_t channel = 0, i = 0; channel < channels; ++channel) {
      for (const int64_t at : read) {
        if (at >= 0 && written == 0) x[channel * inputs + at] += patches[i];
        if (at >= 0 && written != 0) patches[i] = x[channel * inputs + at];
        ++i;
      }
    }
    if (written == 1)
      multiply(y, flipped(patches.data(), depth, outputs).data(), w, filters, outputs, depth);
    if (written == 2) multiply(w, patches.data(), y, filters, depth, outputs);
  }
  tensors[written].write(written == 0 ? image : written == 1 ? weight : output);
}

void attend(const std::vector<Strided>& tensors, float scale) {
  const std::vector<float> q = tensors[0].read(), k = tensors[1].read(), v = tensors[2].read();
  const int64_t queries = tensors[0].shape[2], keys = tensors[1].shape[2];
  const int64_t width = tensors[0].shape[3], value_width = tensors[2].shape[3];
  std::vector<float> result(product(tensors[3].shape));
  for (int64_t query = 0; query < std::ssize(q) / width; ++query) {
    const int64_t first = query / queries * keys;
    std::vector<float> shares(keys);
    multiply(&k[first * width], &q[query * width], shares.data(), keys, width, 1);
    const float largest = std::ranges::max(shares);
    float total = 0;
    for (float& share : shares) total += share = std::exp(scale * (share - largest));
    for (float& share : shares) share /= total;
    multiply(shares.data(), &v[first * value_width], &result[query * value_width], 1, keys,
             value_width);
  }
  tensors[3].write(result);
}

}  // namespace stand_in
