// How a matrix product is cut into tasks and cache blocks.
#pragma once

#include "cpu/gemm/gemm.hpp"

namespace onnxgrad::cpu {

struct GemmPlan {
  // These decide the order of sums, so they follow from the sizes alone.
  int64_t k_splits, k_per_split;  // Stretches of the depth that are summed apart.
  int64_t kc;
  int64_t parts, part_rows;  // Runs of rows whose column sums are kept apart.

  int workers;
  int64_t bands;  // Of rows. The tasks of one follow each other, and so go to one worker.
  int64_t mc;     // Of the left operand, which are fetched, multiplied and finished together.
  int64_t rows, columns;  // Of one task.
  int64_t packed_depth;   // How much of the right operand is kept packed.
  int64_t row_block;      // Rows whose sums are kept while the depth is walked.

  bool is_resident() const { return packed_depth >= k_per_split; }
};

GemmPlan plan_gemm(const GemmOperands& x, const Simd& simd, int workers);

}  // namespace onnxgrad::cpu
