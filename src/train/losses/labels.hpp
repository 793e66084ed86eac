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
  /// Along this axis, the last or else axis 1, each run of several labels has a single 1.
  std::optional<int> one_hot_axis;
};

/// A language model's labels, [samples, positions], moved so that each position predicts the next
/// token. It is undefined unless `labels` are absent, or equal `ids` wherever they count. Absent
/// ones leave out the padding that `mask` shows, if there is a mask.
Tensor next_token_labels(const Tensor& ids, const Tensor& labels, const Tensor& mask,
                         int64_t ignore_index);

}  // namespace onnxgrad
