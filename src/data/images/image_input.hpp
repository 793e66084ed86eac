// Preprocesses images for a model's input: decoding, random crop and flip, resizing, normalization,
// and the layout (NCHW, NHWC, grey without a channel axis, or flattened).
#pragma once

#include "data/samples.hpp"

namespace onnxgrad::data {

class ImageInput {
 public:
  /// Fills in the size, mean and std of `preprocessing`, from the dataset's options, the input's
  /// shape, and what is there already.
  ImageInput(const ValueInfo& input, const Dataset& dataset, Preprocessing& preprocessing);

  Tensor new_batch(int64_t samples) const;
  /// Decodes the bytes of `file` into batch[sample]. A key seeds the random flip and crop, if the
  /// dataset asks for those.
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
