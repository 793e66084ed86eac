// Bringing an image to a model's size.
#pragma once

#include "data/images/image.hpp"

namespace onnxgrad::data {

/// A part of an axis, in shares of its length.
struct Extent {
  double start = 0, length = 1;
};

/// Shown upright, the part at `rows` and `columns` is stretched to `height` by `width`, bilinearly
/// and with antialiasing, and then perhaps mirrored. Each pixel is 4 floats from 0 to 255.
std::vector<float> resample(const Image& image, Extent rows, Extent columns, int64_t height,
                            int64_t width, bool mirror);

}  // namespace onnxgrad::data
