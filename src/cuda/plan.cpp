// Grids, view helpers and scratch allocation, and turning a plan's actions into tasks.
#include "cuda/plan.hpp"

#include <bit>
#include <numeric>

#include "core/platform/memory.hpp"

namespace onnxgrad::cuda {
namespace {

constexpr int64_t kWorkspaceAlignment = 256;
constexpr int kUnplaced = -1;

/// The half-open byte range that a view spans in its buffer.
std::pair<int64_t, int64_t> bytes_of(View view) {
  if (view.size() == 0) return {0, 0};
  if (!view.picks.empty()) view.shape[0] = view.table_rows;
  int64_t first = view.offset, last = first;
  for (size_t axis = 0; axis < view.shape.size(); ++axis)
    (view.strides[axis] < 0 ? first : last) += (view.shape[axis] - 1) * view.strides[axis];
  const auto size = static_cast<int64_t>(size_of(view.dtype));
  return {first * size, (last + 1) * size};
}

/// The sets of counters are used in turn, so that reductions seldom wait for each other.
Access take_counters(Context& context) {
  constexpr int64_t kSetBytes = kCountersInSet * sizeof(int32_t);
  return {static_cast<std::byte*>(context.counters.get()) +
              context.next_counters++ % kCounterSets * kSetBytes,
          kSetBytes, true};
}

}  // namespace

int64_t threads_for(int64_t count, int64_t limit) {
  return std::min(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count))), limit);
}

Grid grid_of_items(int64_t count) {
  return {ceil_div(count, kBlockThreads), 1, threads_for(count), 1};
}

Grid grid_of_rows(int64_t rows, int64_t length) {
  // Once there are enough elements to fill the GPU, each thread takes up to four columns.
  const int64_t along =
      threads_for(ceil_div(length, std::clamp<int64_t>(rows * length >> 16, 1, 4)));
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
  return static_cast<uint32_t>(std::gcd(address_of(view).value, int64_t{kDeviceAlignment}));
}

int64_t grain_of(int64_t length, const std::vector<View>& views) {
  for (const View& view : views) length = std::gcd(length, view.offset);
  return length;
}

Plan::Plan(Context& shared, const ir::Launch& launch) : context(shared), commits(launch.commits) {
  const auto add = [&](const View& view, bool is_written) {
    const auto [first, end] = bytes_of(view);
    if (view.buffer != ir::kIotaBuffer)
      extents_.push_back({view.buffer, first, end, is_written ? SIZE_MAX : 0});
  };
  launch.each_read([&](const View& view) { add(view, false); });
  launch.each_write([&](const View& view) { add(view, true); });
  add(status_view(), ir::is_effect(launch.op));
}

View Plan::scratch(View view) {
  if (view.buffer != kUnplaced) return view;
  view.buffer = kScratchBuffer;
  view.offset = static_cast<int64_t>(scratch_bytes_ / size_of(view.dtype));
  const auto [first, end] = bytes_of(view);
  extents_.push_back({kScratchBuffer, first, end, SIZE_MAX});
  scratch_bytes_ += aligned(end - first);
  shared_bytes = scratch_bytes_ + workspace_bytes_;
  return view;
}

void Plan::only_read(const View& scratch) {
  for (Extent& extent : extents_) {
    if (extent.buffer == kScratchBuffer && extent.first == address_of(scratch).value)
      extent.writers = actions_.size();
  }
}

void Plan::launch(const Source& source, const Grid& grid, bool may_join) {
  constexpr size_t kMostJobs = 16, kMostWords = 4000;  // A kernel's argument may have 32,764 bytes.
  const size_t jobs =
      may_join ? std::clamp<size_t>(kMostWords / source.words().size(), 1, kMostJobs) : 1;
  functions.push_back(
      &function_for(*context.gpu, source.head(context.options.wide_from, jobs), source.body()));
  actions_.push_back({source.words(), functions.back(), grid, jobs});
}

void Plan::call(std::shared_ptr<Routine> routine, const std::vector<View>& operands) {
  if (routine->workspace_bytes > 0)
    workspace_bytes_ = std::max(workspace_bytes_, routine->workspace_bytes + kWorkspaceAlignment);
  shared_bytes = scratch_bytes_ + workspace_bytes_;
  Action& action = actions_.emplace_back(Action{.words = {}, .routine = std::move(routine)});
  for (const View& view : operands) action.words.push_back(address_of(view));
}

void Plan::run(const Frame& frame) {
  const auto start_of = [&](int buffer) {
    return static_cast<std::byte*>(buffer == kScratchBuffer  ? frame.shared_scratch
                                   : buffer == kStatusBuffer ? context.status.get()
                                                             : frame.buffers[buffer]);
  };
  std::byte* workspace = frame.shared_scratch + scratch_bytes_;
  workspace += -reinterpret_cast<uintptr_t>(workspace) % kWorkspaceAlignment;
  for (const Action& action : actions_) {
    std::vector<Access> accesses;
    for (const Extent& extent : extents_) {
      // An action is taken to access an extent if one of its arguments points to that buffer, or
      // for scratch, into that extent.
      const auto leads_there = [&](const Word& word) {
        return word.buffer == extent.buffer &&
               (extent.buffer != kScratchBuffer ||
                (word.value >= extent.first && word.value < extent.end));
      };
      if (std::ranges::any_of(action.words, leads_there))
        accesses.push_back({start_of(extent.buffer) + extent.first, extent.end - extent.first,
                            static_cast<size_t>(&action - actions_.data()) < extent.writers});
    }
    if (action.routine) {
      std::vector<void*> operands;
      for (const Word& word : action.words) operands.push_back(start_of(*word.buffer) + word.value);
      accesses.push_back({workspace, static_cast<int64_t>(action.routine->workspace_bytes), true});
      context.tasks.add(
          [&action, operands, workspace] { action.routine->run(operands, workspace); },
          std::move(accesses));
      continue;
    }
    Job job{context.gpu.get(), action.function, action.grid, action.most_jobs};
    for (const Word& word : action.words) {
      const std::byte* start = nullptr;
      if (word.buffer == kCounterBuffer) {
        const Access counters = take_counters(context);
        accesses.push_back(counters);
        start = static_cast<const std::byte*>(counters.start);
      } else if (word.buffer) {
        start = start_of(*word.buffer);
      }
      job.words.push_back(word.value + reinterpret_cast<int64_t>(start));
    }
    context.tasks.add(std::move(job), std::move(accesses));
  }
}

}  // namespace onnxgrad::cuda
