// How a GEMM is cut into tasks for the threads, and into blocks for the caches.
#pragma once

#include "cpu/gemm/gemm.hpp"

namespace onnxgrad::cpu {

struct GemmPlan {
  // These decide the order of floating-point sums, so they must not depend on the number of
  // threads.
  int64_t k_splits, k_per_split;  // Split-K: ranges of K that are summed separately.
  int64_t kc;                     // The length of K in one call of the microkernel.
  // The epilogue's reductions, such as column sums, keep a partial total for each part of the rows.
  int64_t parts, part_rows;

  int workers;
  int64_t bands;  // Bands of rows. A band's tasks are consecutive, and so go to one worker.
  int64_t mc;     // Rows of A that are fetched, multiplied and sent to the epilogue together.
  int64_t rows, columns;  // One task's tile of C.
  int64_t packed_depth;   // How many rows of B are kept packed at a time.
  int64_t row_block;      // Rows of C that are accumulated during one walk over K.

  /// Whether a task's whole block of B stays packed, so that it is packed once for all rows.
  bool is_resident() const { return packed_depth >= k_per_split; }
};

GemmPlan plan_gemm(const GemmOperands& x, const Simd& simd, int workers);

}  // namespace onnxgrad::cpu
