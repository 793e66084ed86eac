// Blocks and grids for expressions.
#include "cuda/split.hpp"

#include "cuda/plan.hpp"

namespace onnxgrad::cuda {
namespace {

constexpr int64_t kPackWidth = 4, kSmallestPacked = 4096;
constexpr int64_t kEnoughBlocks = 1024, kShortestLoop = 8;

/// Of `view`, the axes on which `target` reduces, or the others.
View some_axes(View view, const View& target, bool reduced) {
  for (size_t axis = 0; axis < view.shape.size(); ++axis) {
    if ((target.strides[axis] == 0) != reduced) view.shape[axis] = 1;
  }
  return flattened(view);
}

}  // namespace

View Split::kept_of(const View& target) { return some_axes(target, target, false); }

Split::Split(const View& target, bool may_part)
    : kept(some_axes(dense_view(DType::Int64, target.shape), target, false)),
      reduced(some_axes(dense_view(DType::Int64, target.shape), target, true)),
      reduces_innermost(reduced.size() > 1 && reduced.strides.back() == 1) {
  const int64_t innermost = (reduces_innermost ? reduced : kept).shape.back();
  width = innermost % kPackWidth == 0 && target.size() >= kSmallestPacked ? kPackWidth : 1;
  int64_t trips = 0;
  if (reduces_innermost) {
    grid = grid_of_rows(kept.size(), reduced.size() / width);
    trips = reduced.size() / width / grid.threads_x;
  } else {
    const int64_t items = kept.size() / width;
    const int64_t down = threads_for(ceil_div(reduced.size(), kShortestLoop),
                                     kBlockThreads / threads_for(items, 32));
    const int64_t along = threads_for(items, kBlockThreads / down);
    grid = {ceil_div(items, along), 1, along, down};
    trips = reduced.size() / down;
  }
  if (may_part)
    grid.blocks_y =
        std::clamp<int64_t>(trips / kShortestLoop, 1, ceil_div(kEnoughBlocks, grid.blocks_x));
}

}  // namespace onnxgrad::cuda
