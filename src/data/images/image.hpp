// Decoding JPEG, PNG, WebP, TIFF and BMP files.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>
#include <vector>

namespace onnxgrad::data {

struct ImageSize {
  int64_t height = 0, width = 0;
  /// Whether the ratio of their sides is the same, but for rounding.
  bool is_shaped_like(ImageSize other) const;
};

struct Image {
  static constexpr int kChannels = 4;  // Red, green, blue, and any index into a palette.
  /// Refuses a size over the limit.
  void allocate(int64_t rows, int64_t columns, bool has_16_bits = false);

  int64_t height = 0, width = 0;
  /// Only one of these is used: the second for a file of 16 bits a channel.
  std::vector<uint8_t> pixels;
  std::vector<uint16_t> deep_pixels;
  /// The EXIF orientation, 1 to 8: how to rotate and mirror the stored pixels for display.
  int orientation = 1;
  bool is_indexed = false;
  ImageSize whole{};  // Turned upright, and before any downscaling while it was decoded.
};

/// Detects the format from the contents. A JPEG may be downscaled while it is decoded, but not to
/// fewer than `least` pixels on a side.
Image decode_image(std::string_view bytes, int64_t least);

/// The same for a file, whose path any error names.
Image read_image(const std::filesystem::path& file, int64_t least = INT32_MAX);

/// Reads the orientation tag (0x112) in EXIF's first directory. Damaged EXIF data does not make the
/// pixels wrong, so it gives 1 instead of an error.
int orientation_in(std::string_view exif);

// In image_formats.cpp.
Image decode_webp(std::string_view bytes);
Image decode_tiff(std::string_view bytes);
Image decode_bmp(std::string_view bytes);

}  // namespace onnxgrad::data
