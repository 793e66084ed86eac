// Decoding JPEG, PNG, WebP, TIFF and BMP files.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace onnxgrad::data {

struct Image {
  static constexpr int kChannels = 4;  // Red, green, blue, and one that is not used.
  /// Refuses a size over the limit.
  void allocate(int64_t rows, int64_t columns, bool has_16_bits = false);

  int64_t height = 0, width = 0;
  /// Only one of these is used: the second for a file of 16 bits a channel.
  std::vector<uint8_t> pixels;
  std::vector<uint16_t> deep_pixels;
  /// As EXIF numbers the ways to turn and mirror the stored pixels for showing them.
  int orientation = 1;
};

/// The format is told by the contents. A JPEG may come out smaller, but with `least` pixels or more
/// on each side.
Image decode_image(std::string_view bytes, int64_t least);

/// From EXIF's first directory. Damage there does not make the pixels wrong, so it is no error.
int orientation_in(std::string_view exif);

// In image_formats.cpp.
Image decode_webp(std::string_view bytes);
Image decode_tiff(std::string_view bytes);
Image decode_bmp(std::string_view bytes);

}  // namespace onnxgrad::data
