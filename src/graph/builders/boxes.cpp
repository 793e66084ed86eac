// Finding boxes in indices, and assembling a tensor around one.
#include "graph/builders/boxes.hpp"

#include "graph/builders/elementwise.hpp"
#include "graph/builders/views.hpp"

namespace onnxgrad::ir {

Value with_known_repeats(Value indices) {
  if (indices.node().op != Op::Constant || indices.size() == 0 || indices.dtype() != DType::Int64)
    return indices;
  const Tensor all = indices.graph().known(indices);
  const auto *const elements = all.data<int64_t>(), *const end = elements + all.size();
  Value distinct = indices;
  int64_t inner = 1;
  for (int axis = indices.rank(); axis-- > 0; inner *= indices.size(axis)) {
    const int64_t run = inner * indices.size(axis);
    const int64_t* row = elements;
    while (row != end && std::equal(row + inner, row + run, row)) row += run;
    if (row == end) distinct = slice(distinct, axis, 0, 1);
  }
  return broadcast_to(distinct, indices.shape());
}

std::optional<Box> box_of(Value data, const Values& coordinates) {
  Box box{whole_region(data.rank()), data.shape()};
  int next_axis = 0;  // Of the coordinates: the first along which none has varied yet.
  int64_t count = 1;
  for (size_t axis = 0; axis < coordinates.size(); ++axis) {
    const Value own = unbroadcast(coordinates[axis]);
    if (own.node().op != Op::Constant || own.size() == 0) return std::nullopt;
    if (own.size() > 1) {
      const auto along = std::ranges::find(own.shape(), own.size()) - own.shape().begin();
      if (along < next_axis || along == own.rank()) return std::nullopt;
      next_axis = static_cast<int>(along) + 1;
    }
    const std::vector<int64_t> numbers = data.graph().known(own).to_vector<int64_t>();
    const int64_t step = numbers.size() > 1 ? numbers[1] - numbers[0] : 1;
    const auto is_uneven = [&](int64_t a, int64_t b) { return b - a != step; };
    if (step < 1 || std::ranges::adjacent_find(numbers, is_uneven) != numbers.end())
      return std::nullopt;
    box.region.starts[axis] = numbers[0];
    box.region.steps[axis] = step;
    count *= box.shape[axis] = own.size();
  }
  return !coordinates.empty() && count == coordinates[0].size() ? std::optional(box) : std::nullopt;
}

Value with_box(Value base, const Box& box, Value piece) {
  constexpr int64_t kLongestStep = 4;
  if (std::ranges::max(box.region.steps) > kLongestStep) return {};
  Values pieces{piece};
  Regions regions{box.region};
  // `rest` shrinks to the box one axis at a time. The parts that it sheds are kept from `base`.
  Box rest{whole_region(base.rank()), base.shape()};
  for (int axis = 0; axis < base.rank(); ++axis) {
    const auto narrow = [&](int64_t start, int64_t count, int64_t step) {
      rest.region.starts[axis] = start;
      rest.region.steps[axis] = step;
      rest.shape[axis] = count;
    };
    const auto keep = [&](int64_t start, int64_t count, int64_t step) {
      narrow(start, count, step);
      pieces.push_back(slice(base, rest.region, rest.shape));
      regions.push_back(rest.region);
    };
    const int64_t first = box.region.starts[axis], step = box.region.steps[axis];
    const int64_t count = box.shape[axis], end = first + (count - 1) * step + 1;
    keep(0, first, 1);
    for (int64_t gap = 1; gap < step; ++gap) keep(first + gap, count - 1, step);
    keep(end, base.size(axis) - end, 1);
    narrow(first, count, step);
  }
  return assemble(base.shape(), scalar(base.graph(), base.dtype(), 0), pieces, regions);
}

}  // namespace onnxgrad::ir
