// From a file's bytes to one sample of a batch.
#include "data/images/image_input.hpp"

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "core/random.hpp"
#include "data/images/resample.hpp"

namespace onnxgrad::data {
namespace {

constexpr int64_t kUsualSide = 224, kLongestSide = 16384;
// A random crop's smallest fraction of the area, and the most that it changes the aspect ratio.
constexpr double kSmallestCrop = 0.35, kMostStretch = 4.0 / 3;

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

ImageInput::ImageInput(const ValueInfo& input, const Dataset& dataset, Preprocessing& preprocessing)
    : takes_bytes_(input.dtype == DType::UInt8), flip_(dataset.flip), crop_(dataset.crop) {
  read_shape(input, dataset, preprocessing);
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
    channels_last_ = !is_depth(sizes[1]) && is_depth(sizes[3]);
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

void ImageInput::decode_into(const Tensor& batch, int64_t sample, std::string_view file,
                             std::optional<uint64_t> key) const {
  auto uniform = [&, draws = 0]() mutable {
    return static_cast<double>(random_bits(key.value_or(0), draws++) >> 11) * 0x1p-53;
  };
  const bool mirror = uniform() < 0.5 && key && flip_;
  Extent rows, columns;
  if (key && crop_) {
    const double side = std::sqrt(kSmallestCrop + (1 - kSmallestCrop) * uniform());
    const double stretch = std::pow(kMostStretch, uniform() - 0.5);
    rows.length = std::min(side * stretch, 1.0);
    columns.length = std::min(side / stretch, 1.0);
    for (Extent* part : {&rows, &columns}) part->start = (1 - part->length) * uniform();
  }
  // Decode at least 1.5 times the size needed, so that the resampling filter still does the last
  // reduction, and a JPEG decoded at reduced size looks like one decoded in full.
  const int64_t least = std::llround(1.5 * static_cast<double>(std::max(height_, width_)) /
                                     std::min(rows.length, columns.length));
  std::vector<float> pixels =
      resample(decode_image(file, least), rows, columns, height_, width_, mirror);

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
}

std::string ImageInput::summary() const {
  const std::string size = fmt::format("{} by {}, {}", height_, width_,
                                       channels_ == 1 ? "grey"
                                       : is_bgr_      ? "BGR"
                                                      : "RGB");
  return takes_bytes_ ? size + ", as bytes"
                      : fmt::format("{}, from 0 to 1 less the mean {:g} and over the std {:g}",
                                    size, fmt::join(mean_, ","), fmt::join(std_, ","));
}

}  // namespace onnxgrad::data
