// A small cost model chooses the tasks. Nothing is chosen by timing.
#include "cpu/gemm_plan.hpp"

#include <bit>
#include <limits>
#include <numeric>

#include "cpu/thread_pool.hpp"

namespace onnxgrad::cpu {
namespace {

constexpr int64_t kDeepestBlock = 384;
// Floats of the right operand: in one packed block, and in all that a task keeps packed.
constexpr int64_t kLargestBlock = 96 << 10, kMostResident = 160 << 10;
constexpr int64_t kTallestBlock = 8 * kPanelRows;
constexpr int64_t kTallestTask = 2048;
constexpr int64_t kShortTaskCycles = 150000;

/// The length of the fewest equal pieces that are no longer than `most`.
int64_t even_length(int64_t total, int64_t most, int64_t multiple) {
  return round_up(ceil_div(total, std::max<int64_t>(ceil_div(total, most), 1)), multiple);
}

int64_t power_of_two_below(int64_t limit) {
  return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(std::max<int64_t>(limit, 1))));
}

void plan_sums(const Operands& x, GemmPlan& plan) {
  // A small result of a deep product has too few tasks, each of which reads a whole operand.
  const int64_t results = x.batches * x.rows * x.columns;
  const bool deep = x.depth >= 4 * std::max(x.rows, x.columns);
  const int64_t splits =
      power_of_two_below(deep ? std::min<int64_t>({x.depth / 768, (1 << 20) / results, 32}) : 1);
  plan.split_depth = round_up(std::max<int64_t>(ceil_div(x.depth, splits), 1), x.in_pairs ? 2 : 1);
  plan.splits = std::max<int64_t>(ceil_div(x.depth, plan.split_depth), 1);
  plan.depth_block =
      even_length(plan.split_depth, x.in_pairs ? 2 * kDeepestBlock : kDeepestBlock, 16);
  plan.part_rows = ceil_div(x.rows, power_of_two_below(std::min<int64_t>(x.rows / 24, 64)));
  plan.parts = ceil_div(x.rows, plan.part_rows);
}

void plan_blocks(const Operands& x, GemmPlan& plan) {
  const bool resident = x.packed_rows(plan.split_depth) * plan.columns <= kMostResident;
  plan.packed_depth = resident ? plan.split_depth : plan.depth_block;
  const bool needs_one_pass = plan.packed_depth >= plan.split_depth;
  plan.row_block = needs_one_pass ? kPanelRows : even_length(plan.rows, kTallestBlock, 6);
}

/// In cycles, roughly.
double cost_of(const Operands& x, const GemmPlan& plan, const Simd& simd) {
  const int64_t tasks =
      x.batches * plan.splits * ceil_div(x.rows, plan.rows) * ceil_div(x.columns, plan.columns);
  const int64_t packings =
      plan.packed_depth >= plan.split_depth ? 1 : ceil_div(plan.rows, plan.row_block);
  const auto rows = static_cast<double>(plan.rows);
  const auto columns = static_cast<double>(plan.columns);
  const double per_depth = rows * columns / static_cast<double>(2 * simd.lanes) +
                           0.3 * columns * static_cast<double>(packings) + 0.3 * rows;
  return static_cast<double>(ceil_div(tasks, plan.workers)) *
         (per_depth * static_cast<double>(plan.split_depth) + 200);
}

}  // namespace

GemmPlan plan_gemm(const Operands& x, const Simd& simd, int workers) {
  GemmPlan plan{};
  plan_sums(x, plan);
  const double products =
      static_cast<double>(x.batches * x.rows * round_up(x.columns, simd.lanes)) *
      static_cast<double>(x.depth + 8);
  plan.workers = workers_for(products / static_cast<double>(2 * simd.lanes), workers);

  const int64_t widest = std::min<int64_t>(kLargestBlock / x.packed_rows(plan.depth_block), 1024) /
                         simd.panel_columns * simd.panel_columns;
  const int64_t fewest_columns = ceil_div(x.columns, widest);
  const int64_t fewest_rows = ceil_div(x.rows, kTallestTask);
  GemmPlan best{};
  double lowest = std::numeric_limits<double>::infinity();
  const int64_t choices = std::min(2 * plan.workers, 32);
  for (int64_t across = fewest_columns; across < fewest_columns + choices; ++across) {
    plan.columns = std::min(round_up(ceil_div(x.columns, across), simd.panel_columns),
                            round_up(x.columns, simd.lanes));
    for (int64_t down = fewest_rows; down < fewest_rows + choices; ++down) {
      plan.rows = ceil_div(plan.parts, down) * plan.part_rows;
      plan_blocks(x, plan);
      if (const double cost = cost_of(x, plan, simd); cost < lowest) {
        lowest = cost;
        best = plan;
      }
    }
  }
  // A worker keeps a resident operand packed from one task to the next. So tasks can be short, and
  // even out threads of unequal speed.
  if (best.packed_depth >= best.split_depth && best.workers > 1) {
    const int64_t rows =
        ceil_div(kShortTaskCycles * 2 * simd.lanes, best.columns * (best.split_depth + 32));
    best.rows = std::min(best.rows, round_up(rows, std::lcm(best.part_rows, 6)));
  }
  return best;
}

}  // namespace onnxgrad::cpu
