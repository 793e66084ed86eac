// How a model takes its images.
#pragma once

#include "data/samples.hpp"

namespace onnxgrad::data {

class ImageInput {
 public:
  /// Settles the size, mean and deviation in `preprocessing`, from the dataset, the input, and what
  /// is there already.
  ImageInput(const ValueInfo& input, const Dataset& dataset, Preprocessing& preprocessing);

  Tensor new_batch(int64_t samples) const;
  /// With a key, it is flipped and cropped at random, as far as the dataset asks.
  void decode_into(const Tensor& batch, int64_t sample, std::string_view file,
                   std::optional<uint64_t> key) const;
  bool takes_bytes() const { return takes_bytes_; }
  std::string summary() const;

 private:
  void read_shape(const ValueInfo& input, const Dataset& dataset, Preprocessing& preprocessing);

  int64_t channels_ = 3, height_ = 0, width_ = 0;
  int rank_ = 4;
  bool channels_last_ = false, is_bgr_ = false, takes_bytes_, flip_, crop_;
  std::vector<double> mean_, std_;
};

}  // namespace onnxgrad::data
