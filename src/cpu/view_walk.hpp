// Maps row-major indices of a strided view to offsets in memory, counted in elements.
#pragma once

#include "cpu/kernels.hpp"

namespace onnxgrad::cpu {

/// The offset of row-major index `index`, taken over only the first `rank` axes.
inline int64_t offset_of(const ir::View& view, int64_t index, size_t rank) {
  if (rank == 0) return 0;
  int64_t offset = 0;
  for (size_t axis = rank - 1; axis > 0; --axis) {
    const auto [outer, position] = divide(index, view.shape[axis]);
    offset += position * view.strides[axis];
    index = outer;
  }
  return offset + index * view.strides[0];
}

/// The offset of element `index` of a view that gathers rows of a table, as an embedding does. A
/// row out of range is clamped, since reporting it is the job of a Check primitive.
inline int64_t picked_offset(const Frame& frame, const ir::View& view, int64_t index) {
  const int64_t row = frame.at<int64_t>(view.picks[0])[index / view.shape[1]];
  return std::clamp<int64_t>(row, 0, view.table_rows - 1) * view.shape[1] + index % view.shape[1];
}

/// The offset of the first of `indices`, or nothing if they cross the end of the last axis.
inline std::optional<int64_t> offset_of_run(const ir::View& view, Range indices) {
  const size_t rank = view.shape.size();
  if (rank > 1 && divide(indices.first, view.shape.back()).rest + indices.count > view.shape.back())
    return {};
  return offset_of(view, indices.first, rank);
}

/// Covers `indices` with 2-D strided blocks, and calls `visit(offset, done, block)` for each in
/// order. `done` is the number of elements in the blocks before it.
template <class Visit>
void each_block(const ir::View& view, Range indices, const Visit& visit) {
  const size_t rank = view.shape.size();
  const int64_t stride = view.strides.back();
  if (rank == 1) return visit(indices.first * stride, 0, Block{1, indices.count, 0, stride});
  const int64_t width = view.shape.back();
  const int64_t height = view.shape[rank - 2];
  auto [row, column] = divide(indices.first, width);
  for (int64_t done = 0; done < indices.count; column = 0) {
    const int64_t left = indices.count - done;
    Block block{1, std::min(left, width - column), view.strides[rank - 2], stride};
    if (block.columns == width)
      block.rows = std::min(divide(left, width).quotient, height - divide(row, height).rest);
    visit(offset_of(view, row, rank - 1) + column * stride, done, block);
    row += block.rows;
    done += block.rows * block.columns;
  }
}

}  // namespace onnxgrad::cpu
