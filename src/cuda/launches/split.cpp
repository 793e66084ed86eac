// Chooses the vector width, block shape and grid for an expression.
#include "cuda/launches/split.hpp"

#include <numeric>

#include "cuda/plan.hpp"

namespace onnxgrad::cuda {
namespace {

constexpr int64_t kSmallestPacked = 4096;  // Smaller expressions are not vectorized.
constexpr int64_t kEnoughBlocks = kCountersInSet, kShortestLoop = 2;
// A reduction loop of up to this many iterations costs less than a second stage.
constexpr int64_t kLongestUnparted = 8;

/// `view` with only the axes that `target` reduces, or if not `reduced`, with only the others.
View some_axes(View view, const View& target, bool reduced) {
  for (size_t axis = 0; axis < view.shape.size(); ++axis) {
    if ((target.strides[axis] == 0) != reduced) view.shape[axis] = 1;
  }
  return flattened(view);
}

}  // namespace

View Split::kept_of(const View& target) { return some_axes(target, target, false); }

Split::Split(const View& target, int64_t widest)
    : kept(some_axes(dense_view(DType::Int64, target.shape), target, false)),
      reduced(some_axes(dense_view(DType::Int64, target.shape), target, true)),
      reduces_innermost(reduced.size() > 1 && reduced.strides.back() == 1) {
  const int64_t innermost = (reduces_innermost ? reduced : kept).shape.back();
  width = target.size() >= kSmallestPacked ? std::gcd(innermost, widest) : 1;
  int64_t trips = 0;
  if (reduces_innermost) {
    grid = grid_of_rows(kept.size(), reduced.size() / width);
    trips = reduced.size() / width / grid.threads_x;
  } else {
    const int64_t items = kept.size() / width;
    const int64_t least_along = width == 1 ? 32 : 8;
    const int64_t down = threads_for(ceil_div(reduced.size(), kShortestLoop),
                                     kBlockThreads / threads_for(items, least_along));
    const int64_t along = threads_for(items, kBlockThreads / down);
    grid = {ceil_div(items, along), 1, along, down};
    trips = reduced.size() / down;
  }
  if (trips > kLongestUnparted)
    grid.blocks_y =
        std::clamp<int64_t>(trips / kShortestLoop, 1, ceil_div(kEnoughBlocks, grid.blocks_x));
}

}  // namespace onnxgrad::cuda
