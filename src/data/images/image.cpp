// Format detection, and JPEG and PNG decoding. libjpeg-turbo and libpng report errors by longjmp,
// which skips destructors, so no object that has one may be created after setjmp.
#include "data/images/image.hpp"

#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdio>
#include <cstring>
#include <memory>
#include <span>

// Both need <cstdio> first, and jerror.h needs jpeglib.h.
#include <jpeglib.h>
// clang-format off
#include <jerror.h>
// clang-format on
#include <png.h>

#include "core/fail.hpp"
#include "core/file_kinds.hpp"
#include "core/platform/files.hpp"

namespace onnxgrad::data {
namespace {

constexpr int64_t kMostPixels = int64_t{1} << 28;
constexpr int kMostScans = 500;  // Of a progressive JPEG, each of which costs a whole pass.

void check_pixels(int64_t height, int64_t width) {
  if (height > kMostPixels || width > kMostPixels || height * width > kMostPixels)
    fail("its {} by {} pixels are over the limit of 2^28", width, height);
}

class JpegDecoder {
 public:
  JpegDecoder() {
    info_.err = jpeg_std_error(&errors_);
    info_.client_data = this;
    errors_.error_exit = give_up;
    errors_.emit_message = [](j_common_ptr info, int /*level*/) {
      // After these warnings, the library would go on and make up pixels.
      const int code = info->err->msg_code;
      if (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE)
        give_up(info);
    };
    progress_.progress_monitor = [](j_common_ptr info) {
      if (reinterpret_cast<j_decompress_ptr>(info)->input_scan_number <= kMostScans) return;
      info->err->msg_code = JERR_BAD_PROGRESSION;
      give_up(info);
    };
  }
  ~JpegDecoder() { jpeg_destroy_decompress(&info_); }
  JpegDecoder(const JpegDecoder&) = delete;
  JpegDecoder& operator=(const JpegDecoder&) = delete;

  void decode(std::string_view bytes, int64_t least, Image& image) {
    if (setjmp(jump_) != 0) fail("it is cut short or damaged: {}", message_.data());
    jpeg_create_decompress(&info_);
    info_.progress = &progress_;
    jpeg_mem_src(&info_, reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
    jpeg_save_markers(&info_, JPEG_APP0 + 1, 0xFFFF);
    jpeg_read_header(&info_, TRUE);
    check_pixels(info_.image_height, info_.image_width);
    image.whole = {info_.image_height, info_.image_width};
    for (const auto* marker = info_.marker_list; marker != nullptr; marker = marker->next) {
      const std::string_view text(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (text.size() > 6 && text.starts_with("Exif"))
        image.orientation = orientation_in(text.substr(6));
    }
    info_.out_color_space = info_.num_components == 4 ? JCS_CMYK : JCS_EXT_RGBX;
    while (info_.scale_denom < 8 &&
           std::min(info_.image_height, info_.image_width) >= 2 * info_.scale_denom * least)
      info_.scale_denom *= 2;
    jpeg_start_decompress(&info_);
    image.allocate(info_.output_height, info_.output_width);
    while (info_.output_scanline < info_.output_height) {
      JSAMPROW row = &image.pixels[info_.output_scanline * image.width * Image::kChannels];
      jpeg_read_scanlines(&info_, &row, 1);
    }
    // CMYK to RGB. Adobe stores CMYK inverted (255 is no ink), and so do all other writers.
    for (size_t at = 0; info_.num_components == 4 && at < image.pixels.size(); at += 4) {
      for (uint8_t& ink : std::span(image.pixels).subspan(at, 3))
        ink = static_cast<uint8_t>((ink * image.pixels[at + 3] + 127) / 255);
    }
  }

 private:
  [[noreturn]] static void give_up(j_common_ptr info) {
    auto& self = *static_cast<JpegDecoder*>(info->client_data);
    info->err->format_message(info, self.message_.data());
    std::longjmp(self.jump_, 1);
  }

  jpeg_decompress_struct info_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  std::jmp_buf jump_{};
  std::array<char, JMSG_LENGTH_MAX> message_{};
};

/// Checks the chunk lengths, as libpng allocates a chunk before it finds the file too short.
void check_chunks(std::string_view png) {
  for (size_t at = 8; at + 8 <= png.size() && png.substr(at + 4, 4) != "IEND";) {
    size_t length = 0;
    for (const char byte : png.substr(at, 4)) length = length << 8 | static_cast<uint8_t>(byte);
    at += 12 + length;
    if (at > png.size()) fail("it is cut short or damaged: a chunk is longer than the file");
  }
}

class PngDecoder {
 public:
  PngDecoder()
      : png_(png_create_read_struct(PNG_LIBPNG_VER_STRING, this, give_up,
                                    [](png_structp /*png*/, const char* /*warning*/) {})),
        info_(png_create_info_struct(png_)) {}
  ~PngDecoder() { png_destroy_read_struct(&png_, &info_, nullptr); }
  PngDecoder(const PngDecoder&) = delete;
  PngDecoder& operator=(const PngDecoder&) = delete;

  void decode(std::string_view bytes, Image& image) {
    if (info_ == nullptr) throw std::bad_alloc();
    rest_ = bytes;
    if (setjmp(png_jmpbuf(png_)) != 0) fail("it is cut short or damaged: {}", message_.data());
    png_set_read_fn(png_, &rest_, [](png_structp png, uint8_t* target, size_t count) {
      auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(png));
      if (count > rest.size()) png_error(png, "it ends early");
      rest.remove_prefix(rest.copy(reinterpret_cast<char*>(target), count));
    });
    png_read_info(png_, info_);
    const bool is_deep = png_get_bit_depth(png_, info_) == 16;
    image.allocate(png_get_image_height(png_, info_), png_get_image_width(png_, info_), is_deep);
    image.is_indexed = png_get_color_type(png_, info_) == PNG_COLOR_TYPE_PALETTE;
    if (image.is_indexed) {
      png_set_packing(png_);
    } else {
      png_set_expand(png_);
      png_set_swap(png_);  // PNG is big-endian.
      png_set_gray_to_rgb(png_);
      png_set_add_alpha(png_, 0xFF, PNG_FILLER_AFTER);
    }
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    uint8_t* const pixels =
        is_deep ? reinterpret_cast<uint8_t*>(image.deep_pixels.data()) : image.pixels.data();
    for (int64_t row = 0; row < passes * image.height; ++row)
      png_read_row(png_, pixels + row % image.height * png_get_rowbytes(png_, info_), nullptr);
    png_read_end(png_, info_);
    if (image.is_indexed) look_up_colours(image);
    uint8_t* exif = nullptr;
    if (uint32_t size = 0; png_get_eXIf_1(png_, info_, &size, &exif) != 0)
      image.orientation = orientation_in({reinterpret_cast<const char*>(exif), size});
  }

 private:
  /// The indices lie at the start of the pixels, one byte each, so this works from the end.
  void look_up_colours(Image& image) const {
    png_color* palette = nullptr;
    int count = 0;
    png_get_PLTE(png_, info_, &palette, &count);
    for (int64_t i = image.height * image.width; i-- > 0;) {
      const uint8_t index = image.pixels[i];
      const png_color colour = index < count ? palette[index] : png_color{};
      std::ranges::copy(std::array{colour.red, colour.green, colour.blue, index},
                        &image.pixels[i * Image::kChannels]);
    }
  }

  [[noreturn]] static void give_up(png_structp png, const char* cause) {
    auto& message = static_cast<PngDecoder*>(png_get_error_ptr(png))->message_;
    std::snprintf(message.data(), message.size(), "%s", cause);
    png_longjmp(png, 1);
  }

  png_structp png_;
  png_infop info_;
  std::string_view rest_;
  std::array<char, 200> message_{};
};

}  // namespace

int orientation_in(std::string_view exif) {
  const auto number = [&](size_t at, size_t bytes) {
    size_t value = 0;
    for (size_t i = 0; i < bytes && at + bytes <= exif.size(); ++i)
      value = value << 8 | static_cast<uint8_t>(exif[exif[0] == 'I' ? at + bytes - 1 - i : at + i]);
    return value;
  };
  const size_t directory = number(4, 4);
  for (size_t entry = 0; entry < number(directory, 2); ++entry) {
    const size_t at = directory + 2 + 12 * entry;
    if (number(at, 2) == 0x112 && number(at + 8, 2) - 1 < 8)
      return static_cast<int>(number(at + 8, 2));
  }
  return 1;
}

void Image::allocate(int64_t rows, int64_t columns, bool has_16_bits) {
  if (rows < 1 || columns < 1) fail("it has no pixels");
  check_pixels(height = rows, width = columns);
  has_16_bits ? deep_pixels.resize(rows * columns * kChannels)
              : pixels.resize(rows * columns * kChannels);
}

Image decode_image(std::string_view bytes, int64_t least) {
  refuse_other_kinds(bytes, kImageFile);
  Image image;
  if (bytes.starts_with("\xff\xd8")) {
    JpegDecoder().decode(bytes, least, image);
  } else if (bytes.starts_with("\x89PNG")) {
    check_chunks(bytes);
    PngDecoder().decode(bytes, image);
  } else if (bytes.starts_with("RIFF")) {
    image = decode_webp(bytes);
  } else if (bytes.starts_with("II") || bytes.starts_with("MM")) {
    image = decode_tiff(bytes);
  } else if (bytes.starts_with("BM")) {
    image = decode_bmp(bytes);
  } else {
    fail("it is not a JPEG, PNG, WebP, TIFF or BMP image");
  }
  if (image.whole.height == 0) image.whole = {image.height, image.width};
  if (image.orientation > 4) std::swap(image.whole.height, image.whole.width);
  return image;
}

Image read_image(const std::filesystem::path& file, int64_t least) {
  return within(file.string(), [&] { return decode_image(InputFile(file).read_all(), least); });
}

bool ImageSize::is_shaped_like(ImageSize other) const {
  return std::abs(height * other.width - width * other.height) <=
         std::max({height, width, other.height, other.width});
}

}  // namespace onnxgrad::data
