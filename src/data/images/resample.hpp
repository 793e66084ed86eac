// Crops, orients and resizes an image to a model's input size.
#pragma once

#include "data/images/image.hpp"

namespace onnxgrad::data {

/// An interval of an axis, in fractions of its length.
struct Extent {
  double start = 0, length = 1;
};

/// Applies the EXIF orientation, crops to `rows` and `columns`, resizes to `height` by `width`
/// (bilinear or bicubic, with antialiasing), and flips horizontally if `mirror`. Each pixel of the
/// result is 4 floats from 0 to 255.
std::vector<float> resample(const Image& image, Extent rows, Extent columns, int64_t height,
                            int64_t width, bool mirror, bool is_bicubic = false);

}  // namespace onnxgrad::data
