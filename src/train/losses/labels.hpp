// What the values of labels say about the loss that suits them.
#pragma once

#include <optional>

#include "onnxgrad/tensor.hpp"

namespace onnxgrad {

struct LabelSurvey {
  explicit LabelSurvey(const Tensor& labels);

  bool are_whole = true;
  bool are_binary = true;  // Each is 0 or 1, or the usual ignored -100.
  bool vary = false;
  /// The axis along which the labels are one-hot: the last, or else axis 1.
  std::optional<int> one_hot_axis;
};

/// A language model's labels, [samples, positions], shifted so that each position predicts the next
/// token. The result is undefined unless `labels` are absent, or equal `ids` wherever they are not
/// ignored. Labels made from `ids` ignore the padding that `mask` shows, if there is a mask.
Tensor next_token_labels(const Tensor& ids, const Tensor& labels, const Tensor& mask,
                         int64_t ignore_index);

}  // namespace onnxgrad
