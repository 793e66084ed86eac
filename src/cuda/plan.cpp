// Scratch, and queueing a plan's work.
#include "cuda/plan.hpp"

#include <bit>
#include <numeric>

#include "core/memory.hpp"

namespace onnxgrad::cuda {
namespace {

constexpr int64_t kWorkspaceAlignment = 256;
constexpr int kUnplaced = -1;

}  // namespace

int64_t threads_for(int64_t count, int64_t limit) {
  return std::min(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count))), limit);
}

Grid grid_of_items(int64_t count) {
  return {ceil_div(count, kBlockThreads), 1, threads_for(count), 1};
}

Grid grid_of_rows(int64_t rows, int64_t length) {
  const int64_t along = threads_for(ceil_div(length, 4));
  const int64_t together = threads_for(rows, kBlockThreads / along);
  return {ceil_div(rows, together), 1, along, together};
}

View dense_view(DType dtype, const Shape& shape, const Axes& order) {
  return {kUnplaced, 0, dtype, shape, dense_strides(shape, order)};
}

View dense_view(DType dtype, const Shape& shape) {
  return {kUnplaced, 0, dtype, shape, row_major(shape)};
}

View transposed(const View& view, const Axes& order) {
  return {view.buffer,
          view.offset,
          view.dtype,
          permuted(view.shape, order),
          permuted(view.strides, order),
          view.rounding};
}

View transposed(const View& view) {
  Axes order = axis_range(0, static_cast<int>(view.shape.size()));
  std::swap(order.end()[-1], order.end()[-2]);
  return transposed(view, order);
}

View sliced(View view, size_t axis, int64_t first, int64_t count) {
  view.offset += first * view.strides[axis];
  view.shape[axis] = count;
  return view;
}

View entry_of(View view, int64_t index) {
  view.offset += index * view.strides[0];
  view.shape.erase(view.shape.begin());
  view.strides.erase(view.strides.begin());
  return view;
}

uint32_t alignment_of(const View& view) {
  return static_cast<uint32_t>(std::gcd(address_of(view).value, int64_t{kMirrorAlignment}));
}

View Plan::scratch(View view) {
  if (view.buffer != kUnplaced) return view;
  view.buffer = kScratchBuffer;
  view.offset = static_cast<int64_t>(scratch_bytes_ / size_of(view.dtype));
  scratch_bytes_ += aligned(view.size() * size_of(view.dtype));
  shared_bytes = scratch_bytes_ + workspace_bytes_;
  return view;
}

void Plan::launch(const Source& source, const Grid& grid) {
  functions.push_back(
      &function_for(*context.gpu, source.head(context.options.wide_from), source.body()));
  actions_.push_back({source.words(), functions.back(), grid});
  words_.resize(std::max(words_.size(), source.words().size()));
}

void Plan::call(std::shared_ptr<Routine> routine, const std::vector<View>& operands) {
  if (routine->workspace_bytes > 0)
    workspace_bytes_ = std::max(workspace_bytes_, routine->workspace_bytes + kWorkspaceAlignment);
  shared_bytes = scratch_bytes_ + workspace_bytes_;
  Action& action = actions_.emplace_back(Action{.words = {}, .routine = std::move(routine)});
  for (const View& view : operands) action.words.push_back(address_of(view));
  operands_.resize(std::max(operands_.size(), operands.size()));
}

void Plan::run(const Frame& frame) {
  const auto place_of = [&](const Word& word) {
    void* const start = word.buffer == kScratchBuffer  ? frame.shared_scratch
                        : word.buffer == kStatusBuffer ? context.status.get()
                                                       : frame.buffers[*word.buffer];
    return static_cast<std::byte*>(start) + word.value;
  };
  std::byte* workspace = frame.shared_scratch + scratch_bytes_;
  workspace += -reinterpret_cast<uintptr_t>(workspace) % kWorkspaceAlignment;
  for (const Action& action : actions_) {
    if (action.routine) {
      std::ranges::transform(action.words, operands_.begin(), place_of);
      action.routine->run(std::span(operands_).first(action.words.size()), workspace);
      continue;
    }
    std::ranges::transform(action.words, words_.begin(), [&](const Word& word) {
      return word.buffer ? reinterpret_cast<int64_t>(place_of(word)) : word.value;
    });
    context.gpu->launch(action.function->loaded, action.grid, words_.data());
  }
}

}  // namespace onnxgrad::cuda
