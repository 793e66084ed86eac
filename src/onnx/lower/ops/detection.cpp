// NonMaxSuppression. The greedy selection runs as a host call.
#include <algorithm>

#include "onnx/lower/node.hpp"

namespace onnxgrad::onnx {
namespace {

using namespace ir;

struct Box {
  float top, left, bottom, right;

  float area() const { return (bottom - top) * (right - left); }
  /// Intersection over union.
  float overlap(const Box& other) const {
    const float height = std::min(bottom, other.bottom) - std::max(top, other.top);
    const float width = std::min(right, other.right) - std::max(left, other.left);
    return height > 0 && width > 0 ? height * width / (area() + other.area() - height * width) : 0;
  }
};

/// Greedy suppression. The operands are the corners [batch, boxes, 4], the box indices by falling
/// score [batch, classes, boxes] with -1 for those below the score threshold, the most boxes to
/// keep, and the IoU threshold. The result marks the kept entries of that order.
void suppress(std::span<const Tensor> operands, std::span<const Tensor> results) {
  const Shape& shape = results[0].shape();
  const int64_t most = *operands[2].data<int64_t>();
  const float limit = *operands[3].data<float>();
  std::vector<Box> kept;
  for (int64_t i = 0, size = results[0].size(); i < size; ++i) {
    if (i % shape[2] == 0) kept.clear();
    const int64_t index = operands[1].data<int64_t>()[i];
    bool keeps = index >= 0 && std::ssize(kept) < most;
    if (keeps) {
      const float* corners =
          operands[0].data<float>() + 4 * (i / (shape[1] * shape[2]) * shape[2] + index);
      const Box box{corners[0], corners[1], corners[2], corners[3]};
      keeps =
          std::ranges::none_of(kept, [&](const Box& other) { return box.overlap(other) > limit; });
      if (keeps) kept.push_back(box);
    }
    results[0].data<uint8_t>()[i] = keeps ? 1 : 0;
  }
}

Value non_max_suppression(Node& node) {
  const Value scores = node.ranked(1, 3);
  const int64_t classes = scores.size(1), count = scores.size(2);
  const Value boxes = cast(node.shaped(0, {scores.size(0), count, 4}), DType::Float32);
  const Value first = slice(boxes, 2, 0, 2), second = slice(boxes, 2, 2, 2);
  const Value corners = node.flag("center_point_box")
                            ? concat({first - second / 2, first + second / 2}, 2)
                            : concat({minimum(first, second), maximum(first, second)}, 2);
  const auto is_given = [&](size_t index) {
    return node.optional(index) && node.input(index).size() > 0;
  };
  const auto setting = [&](size_t index, DType dtype) {
    return is_given(index) ? cast(reshape(node.input(index), {}), dtype)
                           : scalar(node.graph(), dtype, 0);
  };
  Value order = sorted_order(unsqueeze(scores, -1), count, true);
  if (is_given(4))
    order = select(gather_along(scores, order, 2) > setting(4, scores.dtype()), order, -1);
  const Value kept = true_positions(
      host_call({corners, order, setting(2, DType::Int64), setting(3, DType::Float32)},
                {DType::Bool, scores.shape()}, suppress));
  return stack({kept / (classes * count), kept / count % classes, gather(flat(order), kept, 0)}, 1);
}

}  // namespace

void add_detection(Registry& registry) {
  registry.add("NonMaxSuppression", "s", non_max_suppression);
}

}  // namespace onnxgrad::onnx
