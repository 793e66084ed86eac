// Elements are gathered and scattered one by one in their stored type, and converted in bulk.
#include "cpu/expression/offset_table.hpp"

#include <cstring>

#include "core/convert.hpp"
#include "cpu/expression/lanes.hpp"
#include "cpu/view_walk.hpp"

namespace onnxgrad::cpu {
namespace {

constexpr int64_t kLongest = 512;  // The most entries in a table.

template <class Visit>
void with_size(size_t size, const Visit& visit) {
  if (size == 4) return visit(std::integral_constant<size_t, 4>());
  if (size == 2) return visit(std::integral_constant<size_t, 2>());
  size == 1 ? visit(std::integral_constant<size_t, 1>())
            : visit(std::integral_constant<size_t, 8>());
}

}  // namespace

std::optional<OffsetTable> OffsetTable::of(const ir::View& view) {
  const size_t rank = view.shape.size();
  if (rank < 2 || view.size() < 4 * kLongest || view.buffer == ir::kIotaBuffer ||
      !view.picks.empty())
    return std::nullopt;
  const int64_t columns = view.shape.back(), rows = view.shape[rank - 2];
  // A block is copied with vector code if its rows are contiguous, or if it is a transpose.
  const bool is_strided = view.strides.back() != 0 && view.strides.back() != 1;
  const bool is_slow = columns < 4 || (is_strided && columns < kSmallestBlock);
  const bool transposes = view.strides[rank - 2] == 1;
  if (rows * columns < kSmallestBlock ? is_strided || columns < 8 : is_slow && !transposes)
    return OffsetTable(view);
  return std::nullopt;
}

OffsetTable::OffsetTable(const ir::View& view) : view_(&view), axis_(view.shape.size() - 1) {
  while (axis_ > 0 && inner_ * view.shape[axis_] <= kLongest) inner_ *= view.shape[axis_--];
  offsets_.resize(std::min(kLongest / inner_, view.shape[axis_]) * inner_);
  for (int64_t i = 0; i < std::ssize(offsets_); ++i)
    offsets_[i] = offset_of(view, i, view.shape.size());
}

/// Cuts `indices` into runs that the table covers, and calls `visit(base, offsets, count, done)`
/// for each. Element i of a run is at base + offsets[i], and `done` elements came before the run.
template <class Visit>
void OffsetTable::each_run(const Runs& indices, const Visit& visit) const {
  const int64_t length = view_->shape[axis_];
  for (int64_t row = 0, done = 0; row < indices.rows; ++row) {
    for (Range left = indices.row(row); left.count > 0;) {
      const auto [outer, first] = divide(left.first, inner_);
      const int64_t end =
          std::min(std::ssize(offsets_), (length - divide(outer, length).rest) * inner_);
      const int64_t count = std::min(left.count, end - first);
      visit(offset_of(*view_, outer, axis_ + 1), &offsets_[first], count, done);
      left = {left.first + count, left.count - count};
      done += count;
    }
  }
}

void OffsetTable::load(const Simd& simd, const void* source, const Runs& indices,
                       void* lanes) const {
  const DType dtype = view_->dtype;
  each_run(indices, [&](int64_t base, const int64_t* offsets, int64_t count, int64_t done) {
    alignas(kAlignment) std::array<std::byte, 8 * kLongest> stored;
    void* const own = advance(lanes, done, lane_size(dtype));
    with_size(size_of(dtype), [=, &stored](auto size) {
      const void* start = advance(source, base, size);
      void* const all = dtype == lane_of(dtype) ? own : stored.data();
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i)
        std::memcpy(advance(all, i, size), advance(start, offsets[i], size), size);
    });
    if (dtype != lane_of(dtype)) load_lanes(simd, dtype, stored.data(), {1, count, 0, 1}, own);
  });
}

void OffsetTable::store(const Simd& simd, const void* lanes, const Runs& indices,
                        void* target) const {
  const DType dtype = view_->dtype;
  each_run(indices, [&](int64_t base, const int64_t* offsets, int64_t count, int64_t done) {
    alignas(kAlignment) std::array<std::byte, 8 * kLongest> stored;
    store_lanes(simd, advance(lanes, done, lane_size(dtype)), {1, count, 0, 1}, dtype,
                stored.data());
    with_size(size_of(dtype), [=, &stored](auto size) {
      void* const start = advance(target, base, size);
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i)
        std::memcpy(advance(start, offsets[i], size), &stored[i * size], size);
    });
  });
}

void OffsetTable::add(const float* lanes, const Runs& indices, float* totals) const {
  each_run(indices, [&](int64_t base, const int64_t* offsets, int64_t count, int64_t done) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) totals[base + offsets[i]] += lanes[done + i];
  });
}

}  // namespace onnxgrad::cpu
