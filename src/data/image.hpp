// Decoding JPEG and PNG files.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace onnxgrad::data {

struct Image {
  static constexpr int kPixelBytes = 4;  // Red, green, blue, and one that is not used.
  int64_t height = 0, width = 0;
  std::vector<uint8_t> pixels;
  /// As EXIF numbers the ways to turn and mirror the stored pixels for showing them.
  int orientation = 1;
};

/// The format is told by the contents. A JPEG may come out smaller, but with `least` pixels or more
/// on each side.
Image decode_image(std::string_view bytes, int64_t least);

}  // namespace onnxgrad::data
