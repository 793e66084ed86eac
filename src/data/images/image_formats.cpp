// WebP, TIFF and BMP, through libwebp, libtiff and stb_image.
#include <stb/stb_image.h>
#include <tiffio.h>
#include <webp/decode.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "core/fail.hpp"
#include "data/images/image.hpp"

namespace onnxgrad::data {
namespace {

/// A file in memory, for libraries that read through callbacks.
struct ByteStream {
  size_t read(void* target, size_t count) {
    const size_t done = at < bytes.size() ? bytes.copy(static_cast<char*>(target), count, at) : 0;
    at += done;
    has_run_out = has_run_out || (done == 0 && count > 0);
    return done;
  }
  static ByteStream& of(void* handle) { return *static_cast<ByteStream*>(handle); }

  std::string_view bytes;
  size_t at = 0;
  bool has_run_out = false;
};

using Tiff = std::unique_ptr<TIFF, decltype(&TIFFClose)>;

Tiff open_tiff(ByteStream& stream) {
  // Keep libtiff from printing messages. Its return values say whether it failed.
  [[maybe_unused]] static const auto silenced =
      std::pair(TIFFSetErrorHandler(nullptr), TIFFSetWarningHandler(nullptr));
  const auto read = [](thandle_t self, void* target, tmsize_t count) {
    return static_cast<tmsize_t>(ByteStream::of(self).read(target, count));
  };
  const auto seek = [](thandle_t self, toff_t offset, int whence) -> toff_t {
    ByteStream& own = ByteStream::of(self);
    return own.at = offset + (whence == SEEK_CUR   ? own.at
                              : whence == SEEK_END ? own.bytes.size()
                                                   : 0);
  };
  return {TIFFClientOpen(
              "", "rm", &stream, read, read, seek, [](thandle_t /*self*/) { return 0; },
              [](thandle_t self) -> toff_t { return ByteStream::of(self).bytes.size(); }, nullptr,
              nullptr),
          TIFFClose};
}

template <class T>
T tiff_field(const Tiff& tiff, uint32_t tag) {
  T value = 0;
  TIFFGetFieldDefaulted(tiff.get(), tag, &value);
  return value;
}

/// Reads 16-bit grey or RGB strips, which libtiff's conversion to RGBA would cut to 8 bits.
bool read_deep_tiff(const Tiff& tiff, int64_t samples, Image& image) {
  std::vector<uint16_t> line(TIFFScanlineSize(tiff.get()) / 2);
  if (std::ssize(line) < image.width * samples) return false;
  uint16_t* target = image.deep_pixels.data();
  for (uint32_t row = 0; row < image.height; ++row) {
    if (TIFFReadScanline(tiff.get(), line.data(), row, 0) < 0) return false;
    for (int64_t x = 0; x < image.width; ++x, target += Image::kChannels) {
      for (int channel = 0; channel < 3; ++channel)
        target[channel] = line[x * samples + (samples < 3 ? 0 : channel)];
    }
  }
  return true;
}

}  // namespace

Image decode_webp(std::string_view bytes) {
  const auto* const start = reinterpret_cast<const uint8_t*>(bytes.data());
  WebPBitstreamFeatures features{};
  if (WebPGetFeatures(start, bytes.size(), &features) != VP8_STATUS_OK)
    fail("it is cut short or damaged");
  if (features.has_animation != 0) fail("it is an animation");
  Image image;
  image.allocate(features.height, features.width);
  if (WebPDecodeRGBAInto(start, bytes.size(), image.pixels.data(), image.pixels.size(),
                         features.width * Image::kChannels) == nullptr)
    fail("it is cut short or damaged");
  // After its header, a RIFF file is chunks: a name, a length, and contents of even length.
  for (size_t at = 12; at + 8 <= bytes.size();) {
    uint32_t length = 0;
    std::memcpy(&length, &bytes[at + 4], sizeof(length));
    if (const std::string_view chunk = bytes.substr(at + 8, length); bytes.substr(at, 4) == "EXIF")
      image.orientation =
          orientation_in(chunk.substr(chunk.starts_with("Exif") && chunk.size() > 6 ? 6 : 0));
    at += size_t{8} + length + length % 2;
  }
  return image;
}

Image decode_tiff(std::string_view bytes) {
  ByteStream stream{bytes};
  const Tiff tiff = open_tiff(stream);
  if (!tiff) fail("it is cut short or damaged");
  const auto field = [&](uint32_t tag) { return tiff_field<uint16_t>(tiff, tag); };
  const int samples = field(TIFFTAG_SAMPLESPERPIXEL), colours = field(TIFFTAG_PHOTOMETRIC);
  const bool is_deep = field(TIFFTAG_BITSPERSAMPLE) == 16 && TIFFIsTiled(tiff.get()) == 0 &&
                       field(TIFFTAG_SAMPLEFORMAT) == SAMPLEFORMAT_UINT && samples <= 4 &&
                       field(TIFFTAG_PLANARCONFIG) == PLANARCONFIG_CONTIG &&
                       (colours == PHOTOMETRIC_MINISBLACK || colours == PHOTOMETRIC_RGB);
  if (std::array<char, 1024> cause{}; !is_deep && TIFFRGBAImageOK(tiff.get(), cause.data()) == 0)
    fail("this kind of TIFF is not supported: {}", cause.data());
  const auto height = tiff_field<uint32_t>(tiff, TIFFTAG_IMAGELENGTH),
             width = tiff_field<uint32_t>(tiff, TIFFTAG_IMAGEWIDTH);
  // Declaring the alpha as premultiplied keeps libtiff from multiplying the colours by it.
  uint16_t extras = 0, *kinds = nullptr, associated = EXTRASAMPLE_ASSOCALPHA;
  if (TIFFGetField(tiff.get(), TIFFTAG_EXTRASAMPLES, &extras, &kinds) != 0 && extras == 1)
    TIFFSetField(tiff.get(), TIFFTAG_EXTRASAMPLES, 1, &associated);
  Image image;
  image.allocate(height, width, is_deep);
  // Asked for the orientation that the file has, the library leaves the pixels as they are stored.
  image.orientation = std::clamp<int>(field(TIFFTAG_ORIENTATION), 1, 8);
  if (is_deep ? !read_deep_tiff(tiff, samples, image)
              : TIFFReadRGBAImageOriented(tiff.get(), width, height,
                                          reinterpret_cast<uint32_t*>(image.pixels.data()),
                                          image.orientation, 1) == 0)
    fail("it is cut short or damaged");
  return image;
}

Image decode_bmp(std::string_view bytes) {
  const stbi_io_callbacks callbacks{
      [](void* self, char* target, int count) {
        return static_cast<int>(ByteStream::of(self).read(target, count));
      },
      [](void* self, int count) { ByteStream::of(self).at += count; },
      [](void* self) {
        return ByteStream::of(self).at >= ByteStream::of(self).bytes.size() ? 1 : 0;
      }};
  int width = 0, height = 0, channels = 0;
  ByteStream header{bytes}, stream{bytes};
  if (stbi_info_from_callbacks(&callbacks, &header, &width, &height, &channels) == 0)
    fail("it is damaged, or a compressed kind of BMP");
  // The library goes on with zeros where a file ends early. A pixel takes at least a bit.
  const int64_t rows = std::abs(int64_t{height});
  if (rows * width > 8 * std::ssize(bytes)) fail("it is cut short or damaged");
  Image image;
  image.allocate(rows, width);
  const std::unique_ptr<uint8_t, decltype(&stbi_image_free)> pixels(
      stbi_load_from_callbacks(&callbacks, &stream, &width, &height, &channels, Image::kChannels),
      stbi_image_free);
  if (!pixels || stream.has_run_out || height != image.height || width != image.width)
    fail("it is cut short or damaged");
  std::memcpy(image.pixels.data(), pixels.get(), image.pixels.size());
  return image;
}

}  // namespace onnxgrad::data
