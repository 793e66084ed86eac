// Preprocesses images for a model's input: decoding, random crop and flip, resizing, normalization,
// and the layout (NCHW, NHWC, grey without a channel axis, or flattened).
#pragma once

#include "data/images/image.hpp"
#include "data/samples.hpp"

namespace onnxgrad::data {

/// Where a whole image lies on a model's input, in the input's pixels. It may reach beyond that,
/// or leave margins.
struct Placement {
  ImageSize image, input;
  double top, left, height, width;
  bool is_mirrored = false;  // The input is flipped afterwards.

  /// From a fraction of the image's side to a fraction of the input's, and back.
  double to_input_x(double x) const;
  double to_input_y(double y) const {
    return (top + y * height) / static_cast<double>(input.height);
  }
  double to_image_x(double x) const;
  double to_image_y(double y) const {
    return (y * static_cast<double>(input.height) - top) / height;
  }
};

/// Of an input with four axes: whether they are NHWC, and not NCHW. 0 stands for an open one.
bool has_channels_last(const Shape& sizes);

class ImageInput {
 public:
  /// Fills in the size, mean and std of `preprocessing`, from the dataset's options, the input's
  /// shape, and what is there already.
  ImageInput(const ValueInfo& input, const Dataset& dataset, Preprocessing& preprocessing);

  Tensor new_batch(int64_t samples) const;
  /// A key seeds the random flip and crop, if the dataset asks for those.
  Placement place(ImageSize image, std::optional<uint64_t> key) const;
  /// Decodes `file` into batch[sample], as `place` says.
  Placement decode_into(const Tensor& batch, int64_t sample, const std::filesystem::path& file,
                        std::optional<uint64_t> key) const;
  ImageSize size() const { return {height_, width_}; }
  /// While training, each image is then also shifted and scaled a little.
  void add_jitter() { jitters_ = true; }
  bool takes_bytes() const { return takes_bytes_; }
  std::string summary() const;

 private:
  void read_shape(const ValueInfo& input, const Dataset& dataset, Preprocessing& preprocessing);
  /// 4 floats from 0 to 255 for each of the input's pixels.
  std::vector<float> placed_pixels(const Image& image, const Placement& placement) const;

  std::string fit_ = "stretch";
  double crop_share_ = 1;
  bool is_bicubic_ = false, jitters_ = false;
  int64_t channels_ = 3, height_ = 0, width_ = 0;
  int rank_ = 4;
  bool channels_last_ = false, is_bgr_ = false, takes_bytes_, flip_, crop_;
  std::vector<double> mean_, std_;
};

}  // namespace onnxgrad::data
