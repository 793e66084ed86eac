// What the GEMM-like kernels share at their end: split-K, and handing finished rows to the
// epilogue.
#pragma once

#include "core/thread_pool.hpp"
#include "cpu/expression/runner.hpp"
#include "cpu/gemm/gemm.hpp"

namespace onnxgrad::cpu {

/// Split-K. A result that is small beside its K dimension, such as a weight's gradient, has too few
/// tiles to keep the threads busy. So K is cut into `splits` ranges, each of which is summed into a
/// partial result of its own. `reduce` then adds those up in the order of K, so that the bits do
/// not depend on which thread took which.
class SplitK {
 public:
  SplitK() = default;
  /// Adds `splits` partial results of `size` floats to `shared_bytes`.
  SplitK(size_t& shared_bytes, int64_t splits, int64_t size)
      : splits_(splits), size_(size), partials_(shared_bytes, splits * size + kMostLanes) {}

  float* partial(const Frame& frame, int64_t split) const {
    return partials_.in(frame.shared_scratch) + split * size_;
  }

  /// For each of `tiles`, in parallel: adds up the elements `locate(tile)` of all partial results,
  /// and calls `emit(tile, worker, totals)`, where `totals` points at the tile's first sum.
  template <class Locate, class Emit>
  void reduce(const Frame& frame, const Simd& simd, int64_t tiles, int workers,
              const Locate& locate, const Emit& emit) const {
    parallel_for(tiles, workers, [&](int64_t tile, int worker) {
      const Runs elements = locate(tile);
      for (int64_t row = 0; row < elements.rows; ++row) {
        float* const totals = partial(frame, 0) + elements.row(row).first;
        for (int64_t split = 1; split < splits_; ++split)
          simd.sum_floats(totals, totals + split * size_, {1, elements.count, 0, 1});
      }
      emit(tile, worker, partial(frame, 0) + elements.first);
    });
  }

 private:
  int64_t splits_ = 0, size_ = 0;
  Scratch<float> partials_;
};

/// A finished block of one GEMM's result C, on its way to the epilogue.
struct FinishedBlock {
  const GemmOperands& gemm;
  int64_t batch;
  Range rows, columns;
  Lines<float> sums;
};

/// The epilogue keeps its reductions in numbered partial totals. This is the one that a row of C is
/// summed into, and the first later row that belongs to another.
struct ReductionPart {
  int64_t number, end_row;
};

/// Runs the epilogue on the block, in runs of rows that are evenly spaced in the result and lie in
/// one `part_of(row)`.
template <class PartOf>
void emit_block(const ExpressionRunner& epilogue, const Frame& frame, int worker,
                const FinishedBlock& block, const PartOf& part_of) {
  for (int64_t row = block.rows.first; row < block.rows.end();) {
    const ReductionPart part = part_of(row);
    const Rows place = block.gemm.result(block.batch, row);
    const int64_t count = std::min({place.count, block.rows.end() - row, part.end_row - row});
    epilogue.take(frame, worker, part.number,
                  {place.index + block.columns.first, block.columns.count, count, place.pitch},
                  block.sums[row - block.rows.first], block.sums.pitch);
    row += count;
  }
}

/// A `part_of` for a block whose rows all belong to one part.
inline auto in_part(int64_t number) {
  return [number](int64_t /*row*/) { return ReductionPart{number, kMaxElements}; };
}

}  // namespace onnxgrad::cpu
