// A small cost model chooses the tasks. Nothing is chosen by timing.
#include "cpu/gemm_plan.hpp"

#include <limits>
#include <numeric>

#include "core/thread_pool.hpp"

namespace onnxgrad::cpu {
namespace {

/// What suits the caches of the CPUs that have a form of product.
struct Blocking {
  int64_t strip_rows, deepest, tallest;
  // Floats of the right operand: in one packed block, and in all that a task keeps packed.
  int64_t largest, most_resident;
  double packing;  // Cycles for an element.
};

Blocking blocking_of(const Operands& x) {
  switch (x.multiplier.form()) {
    case Multiplier::Floats: return {48, 384, 384, 96 << 10, 160 << 10, 0.3};
    case Multiplier::Pairs: return {48, 768, 384, 96 << 10, 160 << 10, 0.3};
    case Multiplier::Tiles: return {32, 512, 384, 160 << 10, 256 << 10, 0.2};
    default: return {32, 384, 384, 224 << 10, 256 << 10, 0.5};
  }
}

constexpr int64_t kTallestTask = 2048, kLowestBand = 256;
constexpr int64_t kShortTaskCycles = 150000, kFewestShortTasks = 4;

void plan_sums(const Operands& x, GemmPlan& plan) {
  // A small result of a deep product has too few tasks, each of which reads a whole operand.
  const int64_t results = x.batches * x.rows * x.columns;
  const bool deep = x.depth >= 4 * std::max(x.rows, x.columns);
  const int64_t splits =
      power_of_two_below(deep ? std::min<int64_t>({x.depth / 768, (1 << 20) / results, 32}) : 1);
  plan.split_depth =
      round_up(std::max<int64_t>(ceil_div(x.depth, splits), 1), x.multiplier.depth_step());
  plan.splits = std::max<int64_t>(ceil_div(x.depth, plan.split_depth), 1);
  plan.depth_block = even_length(plan.split_depth, blocking_of(x).deepest,
                                 std::max<int64_t>(x.multiplier.depth_step(), 16));
  plan.part_rows = ceil_div(x.rows, power_of_two_below(std::min<int64_t>(x.rows / 24, 64)));
  // Whole tiles of AMX, or whole vectors of a left operand that lies transposed.
  plan.part_rows = round_up(plan.part_rows, std::lcm(x.row_grain, x.multiplier.depth_step()));
  plan.parts = ceil_div(x.rows, plan.part_rows);
}

void plan_blocks(const Operands& x, GemmPlan& plan) {
  const bool resident =
      x.multiplier.right_size(plan.split_depth, plan.columns) <= blocking_of(x).most_resident;
  plan.packed_depth = resident ? plan.split_depth : plan.depth_block;
  plan.row_block = plan.is_resident()
                       ? plan.strip_rows
                       : even_length(plan.rows, blocking_of(x).tallest, x.multiplier.row_step());
}

/// In cycles, roughly.
double cost_of(const Operands& x, const GemmPlan& plan) {
  const int64_t tasks =
      x.batches * plan.splits * ceil_div(x.rows, plan.rows) * ceil_div(x.columns, plan.columns);
  const int64_t packings = plan.is_resident() ? 1 : ceil_div(plan.rows, plan.row_block);
  const auto rows = static_cast<double>(plan.rows);
  const auto columns = static_cast<double>(plan.columns);
  const double per_depth =
      rows * columns / x.multiplier.products_per_cycle() +
      blocking_of(x).packing * (columns * static_cast<double>(packings) + rows);
  return static_cast<double>(ceil_div(tasks, plan.workers)) *
         (per_depth * static_cast<double>(plan.split_depth) + 200);
}

}  // namespace

GemmPlan plan_gemm(const Operands& x, const Simd& simd, int workers) {
  GemmPlan plan{};
  plan.strip_rows = blocking_of(x).strip_rows;
  plan_sums(x, plan);
  const double products =
      static_cast<double>(x.batches * x.rows * round_up(x.columns, simd.lanes)) *
      static_cast<double>(x.depth + 8);
  plan.workers = workers_for(products / static_cast<double>(2 * simd.lanes), workers);

  const int64_t panel = x.multiplier.column_step();
  const int64_t widest =
      panel * std::min(blocking_of(x).largest / x.multiplier.right_size(plan.depth_block, panel),
                       1024 / panel);
  const int64_t fewest_columns = ceil_div(x.columns, widest);
  const int64_t fewest_rows = ceil_div(x.rows, kTallestTask);
  GemmPlan best{};
  double lowest = std::numeric_limits<double>::infinity();
  const int64_t choices = std::min(2 * plan.workers, 32);
  for (int64_t across = fewest_columns; across < fewest_columns + choices; ++across) {
    plan.columns =
        std::min(round_up(ceil_div(x.columns, across), panel), round_up(x.columns, simd.lanes));
    for (int64_t down = fewest_rows; down < fewest_rows + choices; ++down) {
      plan.rows = ceil_div(plan.parts, down) * plan.part_rows;
      plan_blocks(x, plan);
      if (const double cost = cost_of(x, plan); cost < lowest) {
        lowest = cost;
        best = plan;
      }
    }
  }
  // A worker keeps a resident operand packed from one task to the next. So tasks can be short, and
  // even out threads of unequal speed. Only a few would give the threads unequal shares.
  if (best.is_resident() && best.workers > 1) {
    const int64_t rows =
        ceil_div(kShortTaskCycles * 2 * simd.lanes, best.columns * (best.split_depth + 32));
    const int64_t shorter = round_up(rows, std::lcm(best.part_rows, x.multiplier.row_step()));
    if (kFewestShortTasks * shorter <= best.rows) best.rows = shorter;
  } else if (best.workers > 1) {
    // Each block of rows packs the right operand anew, so it may as well be a task.
    best.rows = round_up(best.row_block, best.part_rows);
    plan_blocks(x, best);
    // The taker packs for itself, from memory.
    best.taking_rows = static_cast<int64_t>(x.multiplier.products_per_cycle() / 2);
    best.hands_over = best.rows > std::max(best.part_rows, best.taking_rows);
  }
  // The kernels before and after share out the same rows, which then stay in one core's caches.
  // For that, each worker packs all of the right operand.
  best.bands =
      x.batches * best.splits == 1 && x.rows >= kLowestBand * best.workers ? best.workers : 1;
  return best;
}

}  // namespace onnxgrad::cpu
