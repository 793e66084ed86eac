// From a file's bytes to one sample of a batch.
#include "data/images/image_input.hpp"

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "core/random.hpp"
#include "core/shape.hpp"
#include "data/images/resample.hpp"

namespace onnxgrad::data {
namespace {

constexpr int64_t kUsualSide = 224, kLongestSide = 16384;
// A random crop's smallest fraction of the area, and the most that it changes the aspect ratio.
constexpr double kSmallestCrop = 0.35, kMostStretch = 4.0 / 3;
constexpr double kMostZoom = 1.25,
                 kMostShift = 0.1;  // Of jitter. The shift is a fraction of a side.
constexpr float kMarginGrey = 114;  // As YOLO's models were trained with.

std::vector<double> per_channel(const char* name, std::vector<double> values, double fallback,
                                int64_t channels) {
  if (values.size() <= 1) values.assign(channels, values.empty() ? fallback : double{values[0]});
  if (std::ssize(values) != channels)
    fail("{} has {} numbers, but the model takes {} channels", name, values.size(), channels);
  for (const double value : values) {
    if (!std::isfinite(value) || (fallback > 0 && value <= 0)) fail("{} cannot be {}", name, value);
  }
  return values;
}

}  // namespace

double Placement::to_input_x(double x) const {
  const double placed = (left + x * width) / static_cast<double>(input.width);
  return is_mirrored ? 1 - placed : placed;
}

double Placement::to_image_x(double x) const {
  return ((is_mirrored ? 1 - x : x) * static_cast<double>(input.width) - left) / width;
}

bool has_channels_last(const Shape& sizes) {
  return sizes[1] != 1 && sizes[1] != 3 && (sizes[3] == 1 || sizes[3] == 3);
}

ImageInput::ImageInput(const ValueInfo& input, const Dataset& dataset, Preprocessing& preprocessing)
    : takes_bytes_(input.dtype == DType::UInt8), flip_(dataset.flip), crop_(dataset.crop) {
  read_shape(input, dataset, preprocessing);
  if (!preprocessing.image_fit.empty()) fit_ = preprocessing.image_fit[0];
  is_bicubic_ = contains(preprocessing.image_fit, "bicubic");
  if (!preprocessing.image_crop.empty())
    crop_share_ = std::clamp(preprocessing.image_crop[0], 0.1, 1.0);
  is_bgr_ = channels_ == 3 && preprocessing.channels == kBgr;
  if (!takes_bytes_ && input.dtype != DType::Undefined && !is_float(input.dtype))
    fail("input \"{}\" is {}, which holds no images", input.name, to_string(input));
  if (takes_bytes_ && !(dataset.mean.empty() && dataset.std.empty()))
    fail("input \"{}\" takes pixels as bytes, so it has no use for mean and std", input.name);
  if (takes_bytes_) return;
  if (!dataset.mean.empty()) preprocessing.mean = dataset.mean;
  if (!dataset.std.empty()) preprocessing.std = dataset.std;
  preprocessing.mean = mean_ = per_channel("mean", preprocessing.mean, 0, channels_);
  preprocessing.std = std_ = per_channel("std", preprocessing.std, 1, channels_);
}

void ImageInput::read_shape(const ValueInfo& input, const Dataset& dataset,
                            Preprocessing& preprocessing) {
  Shape sizes;  // 0 for a dynamic axis.
  for (const Dimension& size : input.shape.value_or(std::vector<Dimension>(4)))
    sizes.push_back(std::holds_alternative<int64_t>(size) ? std::get<int64_t>(size) : 0);
  rank_ = static_cast<int>(sizes.size());
  const auto is_depth = [](int64_t size) { return size == 1 || size == 3; };
  Shape fixed{0, 0};
  if (rank_ == 4) {
    channels_last_ = has_channels_last(sizes);
    channels_ = channels_last_ ? sizes[3] : sizes[1] == 0 ? 3 : sizes[1];
    fixed.assign(sizes.begin() + (channels_last_ ? 1 : 2), sizes.end() - (channels_last_ ? 1 : 0));
  } else if (rank_ == 3) {
    channels_ = 1;
    fixed = {sizes[1], sizes[2]};
  }
  Shape& size = preprocessing.image_size;
  if (!dataset.image_size.empty()) size = dataset.image_size;
  if (size.size() > 2) fail("image_size must be one number or two, but is {}", size);
  if (size.empty() && rank_ == 2) size = {std::llround(std::sqrt(sizes[1]))};
  size = size.empty() ? Shape(2, kUsualSide) : Shape{size.front(), size.back()};
  for (const int axis : {0, 1}) {
    if (fixed[axis] != 0 && fixed[axis] != size[axis] && !dataset.image_size.empty())
      fail("image_size is {}, but input \"{}\" is {}", size, input.name, to_string(input));
    if (fixed[axis] != 0) size[axis] = fixed[axis];
    if (size[axis] < 1 || size[axis] > kLongestSide)
      fail("an image's sides must be from 1 to {}, but are {}", kLongestSide, size);
  }
  height_ = size[0];
  width_ = size[1];
  if (rank_ == 2)
    channels_ = sizes[1] % (height_ * width_) == 0 ? sizes[1] / (height_ * width_) : 0;
  if (rank_ < 2 || rank_ > 4 || !is_depth(channels_)) {
    fail("input \"{}\" is {}, which holds no grey or RGB images of {} by {}", input.name,
         to_string(input), height_, width_);
  }
}

Tensor ImageInput::new_batch(int64_t samples) const {
  return {takes_bytes_ ? DType::UInt8 : DType::Float32,
          rank_ == 2       ? Shape{samples, channels_ * height_ * width_}
          : rank_ == 3     ? Shape{samples, height_, width_}
          : channels_last_ ? Shape{samples, height_, width_, channels_}
                           : Shape{samples, channels_, height_, width_}};
}

Placement ImageInput::place(ImageSize image, std::optional<uint64_t> key) const {
  auto uniform = [&, draws = 0]() mutable {
    return static_cast<double>(random_bits(key.value_or(0), draws++) >> 11) * 0x1p-53;
  };
  const bool mirrors = uniform() < 0.5 && key && flip_, crops = key && crop_;
  // Along each axis: the input's length, and the image's start and length on it.
  const std::array room{static_cast<double>(height_), static_cast<double>(width_)},
      own{static_cast<double>(image.height), static_cast<double>(image.width)};
  std::array<double, 2> start{}, length{};
  for (const int axis : {0, 1})
    length[axis] = std::floor(room[axis] / (crops ? 1 : crop_share_) + 1e-6);
  const std::array scales{length[0] / own[0], length[1] / own[1]};
  for (const int axis : {0, 1}) {
    if (fit_ == "cover") length[axis] = std::floor(own[axis] * std::ranges::max(scales) + 1e-9);
    if (fit_ == "letterbox")
      length[axis] = std::max(std::round(own[axis] * std::ranges::min(scales)), 1.0);
    start[axis] = std::trunc((room[axis] - length[axis]) / 2);
  }
  if (crops || (key && jitters_)) {
    // A window of the input is chosen, and is then stretched to all of it.
    const double side = crops ? std::sqrt(kSmallestCrop + (1 - kSmallestCrop) * uniform())
                              : std::pow(kMostZoom, 2 * uniform() - 1);
    const double stretch = crops ? std::pow(kMostStretch, uniform() - 0.5) : 1;
    for (const int axis : {0, 1}) {
      const double share =
          crops ? std::min(axis == 0 ? side * stretch : side / stretch, 1.0) : side;
      const double window = share * room[axis];
      const double first =
          crops ? std::min(start[axis], 0.0) +
                      (std::max(length[axis], room[axis]) - window) * uniform()
                : (room[axis] - window) / 2 + kMostShift * room[axis] * (2 * uniform() - 1);
      start[axis] = (start[axis] - first) / share;
      length[axis] /= share;
    }
  }
  return {image, size(), start[0], start[1], length[0], length[1], mirrors};
}

std::vector<float> ImageInput::placed_pixels(const Image& image, const Placement& placement) const {
  // The pixels that the image covers along an axis, and the part of the image that they show.
  const auto covered = [](double start, double length, int64_t room) {
    const int64_t first = std::clamp<int64_t>(std::llround(start), 0, room),
                  count = std::clamp<int64_t>(std::llround(start + length), first, room) - first;
    return std::tuple(
        first, count,
        Extent{(static_cast<double>(first) - start) / length, static_cast<double>(count) / length});
  };
  const auto [top, height, rows] = covered(placement.top, placement.height, height_);
  const auto [left, width, columns] = covered(placement.left, placement.width, width_);
  std::vector<float> part;
  if (height > 0 && width > 0)
    part = resample(image, rows, columns, height, width, placement.is_mirrored, is_bicubic_);
  if (height == height_ && width == width_) return part;
  std::vector<float> pixels(4 * height_ * width_, kMarginGrey);
  const int64_t first = placement.is_mirrored ? width_ - left - width : left;
  for (int64_t row = 0; row < height && width > 0; ++row)
    std::copy_n(&part[4 * row * width], 4 * width, &pixels[4 * ((top + row) * width_ + first)]);
  return pixels;
}

Placement ImageInput::decode_into(const Tensor& batch, int64_t sample,
                                  const std::filesystem::path& file,
                                  std::optional<uint64_t> key) const {
  // Decode at least 1.5 times the size needed, so that the resampling filter still does the last
  // reduction, and a JPEG decoded at reduced size looks like one decoded in full.
  const Placement alike = place(size(), key);
  const double zoom = std::max(alike.height / static_cast<double>(height_),
                               alike.width / static_cast<double>(width_));
  const Image image =
      read_image(file, std::llround(1.5 * static_cast<double>(std::max(height_, width_)) * zoom));
  const Placement placement = place(image.whole, key);
  std::vector<float> pixels = placed_pixels(image, placement);

  const int64_t area = height_ * width_, stride = channels_last_ ? channels_ : 1;
  // RGB to grey, with the luma weights of ITU-R BT.601.
  for (int64_t i = 0; channels_ == 1 && i < 4 * area; i += 4)
    pixels[i] = 0.299F * pixels[i] + 0.587F * pixels[i + 1] + 0.114F * pixels[i + 2];
  for (int64_t channel = 0; channel < channels_; ++channel) {
    const int64_t start = sample * channels_ * area + channel * (channels_last_ ? 1 : area);
    const int64_t source = is_bgr_ ? 2 - channel : channel;
    const auto store = [&]<class T>(T* target, double factor, double offset) {
      for (int64_t i = 0; i < area; ++i) {
        target[start + i * stride] = static_cast<T>(
            pixels[4 * i + source] * static_cast<float>(factor) + static_cast<float>(offset));
      }
    };
    if (takes_bytes_) {
      store(batch.data<uint8_t>(), 1, 0.5);
    } else {
      store(batch.data<float>(), 1 / (255 * std_[channel]), -mean_[channel] / std_[channel]);
    }
  }
  return placement;
}

std::string ImageInput::summary() const {
  const std::string size = fmt::format("{} by {}{}, {}", height_, width_,
                                       fit_ == "letterbox"                  ? " with margins"
                                       : fit_ == "cover" || crop_share_ < 1 ? " from the centre"
                                                                            : "",
                                       channels_ == 1 ? "grey"
                                       : is_bgr_      ? "BGR"
                                                      : "RGB");
  return takes_bytes_ ? size + ", as bytes"
                      : fmt::format("{}, from 0 to 1 less the mean {:g} and over the std {:g}",
                                    size, fmt::join(mean_, ","), fmt::join(std_, ","));
}

}  // namespace onnxgrad::data
