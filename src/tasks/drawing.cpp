// Letters come from stb_easy_font, which has only ASCII.
#include "tasks/drawing.hpp"

#include <png.h>
#include <stb/stb_easy_font.h>
#include <stb/stb_image_write.h>

#include <cmath>
#include <set>

#include "core/checksum.hpp"
#include "core/fail.hpp"
#include "core/interrupt.hpp"
#include "core/platform/files.hpp"
#include "core/text.hpp"
#include "core/thread_pool.hpp"
#include "data/images/image_files.hpp"
#include "data/images/resample.hpp"
#include "onnxgrad/threads.hpp"

namespace onnxgrad {
namespace {

using Colour = std::array<uint8_t, 3>;

/// Black for class 0, and then hues that lie a golden angle apart, so that no two are alike.
Colour colour_of(int64_t label) {
  Colour colour{};
  for (int channel = 0; channel < 3 && label > 0; ++channel)
    colour[channel] = static_cast<uint8_t>(
        160 + 95 * std::cos(2.39996 * static_cast<double>(label - 1) - 2.0944 * channel));
  return colour;
}

class Canvas {
 public:
  Canvas(const std::filesystem::path& file, int64_t least, int64_t most) {
    const data::Image image = data::read_image(file, most);
    const int64_t longest = std::max(image.whole.height, image.whole.width);
    scale_ = static_cast<double>(std::clamp(longest, least, most)) / static_cast<double>(longest);
    height_ = std::max<int64_t>(scaled(static_cast<double>(image.whole.height)), 1);
    width_ = std::max<int64_t>(scaled(static_cast<double>(image.whole.width)), 1);
    pen_ = 1 + std::max(height_, width_) / 600;
    const std::vector<float> values = data::resample(image, {}, {}, height_, width_, false);
    pixels_.resize(height_ * width_);
    for (size_t i = 0; i < 3 * pixels_.size(); ++i)
      pixels_[i / 3][i % 3] = static_cast<uint8_t>(std::lround(values[i / 3 * 4 + i % 3]));
  }

  void tint(const Mask& mask) {
    const std::vector<int32_t> labels = mask.pixels();
    std::vector<Colour> colours;
    while (colours.size() < mask.classes.size()) colours.push_back(colour_of(std::ssize(colours)));
    for (int64_t i = 0; i < height_ * width_; ++i) {
      const int32_t label = labels[i / width_ * mask.height / height_ * mask.width +
                                   i % width_ * mask.width / width_];
      for (int channel = 0; channel < 3 && label > 0; ++channel)
        pixels_[i][channel] =
            static_cast<uint8_t>((pixels_[i][channel] + colours[label][channel]) / 2);
    }
  }

  void frame(const Box& box) {
    const Colour colour = colour_of(1 + crc_of(box.label) % 1000);
    const int64_t left = scaled(box.left), top = scaled(box.top), right = scaled(box.right),
                  bottom = scaled(box.bottom), line = 2 * pen_;
    for (const int64_t y : {top, bottom - line}) fill(left, y, right, y + line, colour);
    for (const int64_t x : {left, right - line}) fill(x, top, x + line, bottom, colour);
    write(box.score < 1 ? fmt::format("{} {:.2f}", box.label, box.score) : box.label, left,
          std::max<int64_t>(top - kLineHeight * pen_, 0), colour);
  }

  /// Black letters on a ground of that colour.
  void write(std::string text, int64_t left, int64_t top, Colour ground) {
    text.resize(std::min<size_t>(text.size(), 120));
    std::ranges::replace_if(
        text, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
    const int64_t length = (stb_easy_font_width(text.data()) + 3) * pen_;
    left = std::max<int64_t>(std::min(left, width_ - length), 0);
    fill(left, top, left + length, top + kLineHeight * pen_, ground);
    // Each stroke is a rectangle of four corners, and a corner is x, y, z and a colour.
    std::vector<std::array<float, 16>> strokes(16 * text.size());
    strokes.resize(stb_easy_font_print(2, 2, text.data(), nullptr, strokes.data(),
                                       static_cast<int>(strokes.size() * sizeof(strokes[0]))));
    const auto at = [&](float units) { return std::lround(units) * pen_; };
    for (const auto& stroke : strokes)
      fill(left + at(stroke[0]), top + at(stroke[1]), left + at(stroke[8]), top + at(stroke[9]),
           {});
  }

  std::string encoded(bool as_png) const {
    std::string bytes;
    const auto append = [](void* target, void* part, int size) {
      static_cast<std::string*>(target)->append(static_cast<const char*>(part), size);
    };
    const int width = static_cast<int>(width_), height = static_cast<int>(height_);
    if ((as_png
             ? stbi_write_png_to_func(append, &bytes, width, height, 3, pixels_.data(), 0)
             : stbi_write_jpg_to_func(append, &bytes, width, height, 3, pixels_.data(), 92)) == 0)
      throw std::bad_alloc();
    return bytes;
  }

 private:
  static constexpr int64_t kLineHeight = 12;

  int64_t scaled(double at) const { return std::llround(at * scale_); }
  void fill(int64_t left, int64_t top, int64_t right, int64_t bottom, Colour colour) {
    for (int64_t y = std::max<int64_t>(top, 0); y < std::min(bottom, height_); ++y) {
      for (int64_t x = std::max<int64_t>(left, 0); x < std::min(right, width_); ++x)
        pixels_[y * width_ + x] = colour;
    }
  }

  std::vector<Colour> pixels_;
  int64_t height_, width_, pen_;
  double scale_;
};

std::string indexed_png(const Mask& mask) {
  if (mask.classes.size() > 256)
    fail("a PNG file holds at most 256 classes: write these masks as .jsonl");
  const std::vector<int32_t> labels = mask.pixels();
  const std::vector<uint8_t> indices(labels.begin(), labels.end());
  std::vector<Colour> palette;
  while (palette.size() < 256) palette.push_back(colour_of(std::ssize(palette)));
  png_image image{};
  image.version = PNG_IMAGE_VERSION;
  image.width = mask.width;
  image.height = mask.height;
  image.format = PNG_FORMAT_RGB_COLORMAP;
  image.colormap_entries = palette.size();
  std::string bytes(PNG_IMAGE_PNG_SIZE_MAX(image), '\0');
  size_t size = bytes.size();
  if (png_image_write_to_memory(&image, bytes.data(), &size, 0, indices.data(), 0,
                                palette.data()) == 0)
    fail("the mask cannot be written: {}", image.message);
  return bytes.substr(0, size);
}

void write_file(const std::filesystem::path& path, const std::string& bytes) {
  AtomicFile file(path);
  file.write(bytes);
  file.commit();
}

/// For each image, the path of its drawings without their ending. Folders are kept as far as the
/// images' paths differ.
std::vector<std::string> drawing_names(const std::vector<std::filesystem::path>& images) {
  std::filesystem::path common = images[0].parent_path();
  std::map<std::filesystem::path, int> uses;
  for (const std::filesystem::path& image : images) {
    while (*image.lexically_relative(common).begin() == "..") common = common.parent_path();
    ++uses[std::filesystem::path(image).replace_extension()];
  }
  std::vector<std::string> names;
  for (const std::filesystem::path& image : images) {
    const std::filesystem::path stem = std::filesystem::path(image).replace_extension();
    names.push_back((uses.at(stem) > 1 ? image : stem).lexically_relative(common).string());
  }
  return names;
}

}  // namespace

std::string drawn(const Prediction& prediction, int64_t least, int64_t most, bool as_png,
                  bool has_caption) {
  Canvas canvas(to_text(prediction.at(0).second), least, most);
  std::vector<std::string> caption;
  for (const auto& [name, value] : std::span(prediction).subspan(1)) {
    if (const auto* boxes = std::get_if<std::vector<Box>>(&value)) {
      for (auto box = boxes->rbegin(); box != boxes->rend(); ++box) canvas.frame(*box);
      continue;
    }
    if (const auto* mask = std::get_if<Mask>(&value)) canvas.tint(*mask);
    const auto* number = std::get_if<double>(&value);
    caption.push_back(number != nullptr ? fmt::format("{:.4g}", *number) : to_text(value));
  }
  if (has_caption && !caption.empty())
    canvas.write(fmt::format("{}", fmt::join(caption, " ")), 0, 0, {255, 255, 255});
  return canvas.encoded(as_png);
}

void write_drawings(const std::filesystem::path& path, const std::vector<Prediction>& rows) {
  constexpr int64_t kLeastSide = 384, kMostSide = 4096;
  std::vector<std::filesystem::path> images;
  for (const Prediction& row : rows) {
    const std::filesystem::path& image = images.emplace_back(
        std::filesystem::absolute(to_text(row.at(0).second)).lexically_normal());
    if (!data::is_image_name(image))
      fail("{}: only predictions for images can be drawn. Name a .csv or .jsonl file",
           path.string());
    if (is_same_file(image, path)) fail("{}: the output would replace the data", path.string());
  }
  if (std::error_code ignored; path.has_filename() && !is_directory(path, ignored)) {
    if (rows.size() != 1)
      fail("{}: {} images need a folder, whose name ends in a slash", path.string(), rows.size());
    return write_file(path, drawn(rows[0], kLeastSide, kMostSide,
                                  lowercase(path.extension().string()) == ".png"));
  }
  if (rows.empty()) return;
  const std::vector<std::string> names = drawing_names(images);
  run_without_pool(std::ssize(rows), get_threads(), [&](int64_t i) {
    poll_interrupt();
    const std::string stem = (path / names[i]).string();
    std::error_code ignored;  // Writing the file says what is wrong.
    create_directories(std::filesystem::path(stem).parent_path(), ignored);
    write_file(stem + ".predicted.jpg", drawn(rows[i], kLeastSide, kMostSide));
    if (const auto* mask = std::get_if<Mask>(&rows[i].back().second))
      write_file(stem + ".mask.png", indexed_png(*mask));
  });
}

}  // namespace onnxgrad
