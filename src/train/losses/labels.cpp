// Scans of label values, which run on the host and not in the graph.
#include "train/losses/labels.hpp"

#include <cmath>

#include "core/shape.hpp"

namespace onnxgrad {
namespace {

bool sums_to_one(const std::vector<double>& values, const Shape& shape, int axis) {
  const int64_t count = shape[axis], stride = row_major(shape)[axis];
  for (int64_t block = 0; block < std::ssize(values); block += count * stride) {
    for (int64_t start = block; start < block + stride; ++start) {
      double total = 0;
      for (int64_t i = 0; i < count; ++i) total += values[start + i * stride];
      if (total != 1) return false;
    }
  }
  return count > 1;
}

}  // namespace

LabelSurvey::LabelSurvey(const Tensor& labels) {
  const std::vector<double> values = labels.to_vector<double>();
  for (const double value : values) {
    are_whole = are_whole && value == std::floor(value);
    are_binary = are_binary && (value == 0 || value == 1 || value == -100);
    vary = vary || value != values[0];
  }
  for (const int axis : {1, labels.rank() - 1}) {
    if (are_binary && labels.rank() > 1 && sums_to_one(values, labels.shape(), axis))
      one_hot_axis = axis;
  }
}

Tensor next_token_labels(const Tensor& ids, const Tensor& labels, const Tensor& mask,
                         int64_t ignore_index) {
  if (ids.rank() != 2 || ids.shape()[1] < 2 ||
      (labels.defined() && (labels.shape() != ids.shape() || !is_integer(labels.dtype()))))
    return {};
  std::vector<int64_t> own = ids.to_vector<int64_t>();
  std::vector<int64_t> seen(own.size(), 1);
  if (labels.defined()) {
    const std::vector<int64_t> given = labels.to_vector<int64_t>();
    for (size_t i = 0; i < own.size(); ++i) {
      if (given[i] != ignore_index && given[i] != own[i]) return {};
    }
    own = given;
  } else if (mask.shape() == ids.shape()) {
    seen = mask.to_vector<int64_t>();
  }
  const int64_t length = ids.shape()[1];
  for (int64_t i = 0; i < std::ssize(own); ++i)
    own[i] = (i + 1) % length != 0 && seen[i] != 0 && seen[i + 1] != 0 ? own[i + 1] : ignore_index;
  return Tensor::from(ids.shape(), own);
}

}  // namespace onnxgrad
