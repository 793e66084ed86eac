// Chooses a GEMM's split-K and block sizes by rule, and its task shape by searching with a small
// cost model. Nothing is chosen by timing.
#include "cpu/gemm/gemm_plan.hpp"

#include <limits>
#include <numeric>

#include "core/thread_pool.hpp"

namespace onnxgrad::cpu {
namespace {

/// Block sizes for one form of microkernel, which suit the caches of the CPUs that have it.
struct Blocking {
  int64_t mc, max_kc, max_row_block;  // MC, the largest KC, and the largest row block.
  // The most floats of B in one packed KC block, and in all the blocks that a task keeps packed.
  int64_t largest, max_resident_b;
  double packing;  // Cycles to pack one element.
};

Blocking blocking_of(const GemmOperands& x) {
  switch (x.microkernel.form()) {
    case Microkernel::Fma: return {48, 384, 384, l2_floats(3, 8), l2_floats(5, 8), 0.3};
    case Microkernel::Bf16Dot: return {48, 768, 384, l2_floats(3, 8), l2_floats(5, 8), 0.3};
    case Microkernel::AmxBf16: return {32, 512, 384, l2_floats(5, 8), l2_floats(), 0.2};
    default: return {32, 384, 384, l2_floats(7, 8), l2_floats(), 0.5};
  }
}

// The most rows in a task, and the fewest in a band.
constexpr int64_t kTallestTask = 2048, kLowestBand = 256;
constexpr int64_t kShortTaskCycles = 150000, kFewestShortTasks = 4;

/// Chooses all that affects the order of sums: split-K, KC, and the parts of the reductions.
void plan_sums(const GemmOperands& x, GemmPlan& plan) {
  // With a small C and a long K there are too few tasks, each of which reads a whole operand. So K
  // is split up to 32 ways, as long as each range has 768 elements and the partial results fit in
  // 2^20.
  const int64_t results = x.batches * x.m * x.n;
  const bool deep = x.k >= 4 * std::max(x.m, x.n);
  const int64_t k_splits =
      power_of_two_below(deep ? std::min<int64_t>({x.k / 768, (1 << 20) / results, 32}) : 1);
  plan.k_per_split = round_up(std::max<int64_t>(ceil_div(x.k, k_splits), 1), x.microkernel.kr());
  plan.k_splits = std::max<int64_t>(ceil_div(x.k, plan.k_per_split), 1);
  plan.kc = even_length(plan.k_per_split, blocking_of(x).max_kc,
                        std::max<int64_t>(x.microkernel.kr(), 16));
  plan.part_rows = ceil_div(x.m, power_of_two_below(std::min<int64_t>(x.m / 24, 64)));
  // Round to whole AMX tiles, or to whole vectors of an A that is stored transposed.
  plan.part_rows = round_up(plan.part_rows, std::lcm(x.row_grain, x.microkernel.kr()));
  plan.parts = ceil_div(x.m, plan.part_rows);
}

/// Given a task's shape, decides whether its B stays resident, and how tall a row block is.
void plan_blocks(const GemmOperands& x, GemmPlan& plan) {
  const bool resident =
      x.microkernel.b_size(plan.k_per_split, plan.columns) <= blocking_of(x).max_resident_b;
  plan.packed_depth = resident ? plan.k_per_split : plan.kc;
  plan.row_block = plan.is_resident()
                       ? plan.mc
                       : even_length(plan.rows, blocking_of(x).max_row_block, x.microkernel.mr());
}

/// The estimated cycles of the busiest worker, for multiplying and packing.
double cost_of(const GemmOperands& x, const GemmPlan& plan) {
  const int64_t tasks =
      x.batches * plan.k_splits * ceil_div(x.m, plan.rows) * ceil_div(x.n, plan.columns);
  const int64_t packings = plan.is_resident() ? 1 : ceil_div(plan.rows, plan.row_block);
  const auto rows = static_cast<double>(plan.rows);
  const auto columns = static_cast<double>(plan.columns);
  const double per_depth =
      rows * columns / x.microkernel.macs_per_cycle() +
      blocking_of(x).packing * (columns * static_cast<double>(packings) + rows);
  return static_cast<double>(ceil_div(tasks, plan.workers)) *
         (per_depth * static_cast<double>(plan.k_per_split) + 200);
}

}  // namespace

GemmPlan plan_gemm(const GemmOperands& x, const Simd& simd, int workers) {
  GemmPlan plan{};
  plan.mc = blocking_of(x).mc;
  plan_sums(x, plan);
  const double products = static_cast<double>(x.batches * x.m * round_up(x.n, simd.lanes)) *
                          static_cast<double>(x.k + 8);
  plan.workers = workers_for(products / static_cast<double>(2 * simd.lanes), workers);

  const int64_t panel = x.microkernel.nr();
  const int64_t widest =
      panel * std::min(blocking_of(x).largest / x.microkernel.b_size(plan.kc, panel), 1024 / panel);
  const int64_t fewest_columns = ceil_div(x.n, widest);
  const int64_t fewest_rows = ceil_div(x.m, kTallestTask);
  // Try grids of `down` by `across` tasks, from the coarsest that the size limits allow.
  GemmPlan best{};
  double lowest = std::numeric_limits<double>::infinity();
  const int64_t choices = std::min(2 * plan.workers, 32);
  for (int64_t across = fewest_columns; across < fewest_columns + choices; ++across) {
    plan.columns = std::min(round_up(ceil_div(x.n, across), panel), round_up(x.n, simd.lanes));
    for (int64_t down = fewest_rows; down < fewest_rows + choices; ++down) {
      plan.rows = ceil_div(plan.parts, down) * plan.part_rows;
      plan_blocks(x, plan);
      if (const double cost = cost_of(x, plan); cost < lowest) {
        lowest = cost;
        best = plan;
      }
    }
  }
  // A worker keeps a resident B packed from one task to the next. So tasks can be made short at no
  // cost in packing, which balances threads of unequal speed. That is done only if it yields
  // several times as many tasks, since just a few would divide unevenly among the threads.
  if (best.is_resident() && best.workers > 1) {
    const int64_t rows =
        ceil_div(kShortTaskCycles * 2 * simd.lanes, best.columns * (best.k_per_split + 32));
    const int64_t shorter = round_up(rows, std::lcm(best.part_rows, x.microkernel.mr()));
    if (kFewestShortTasks * shorter <= best.rows) best.rows = shorter;
  } else if (best.workers > 1) {
    // Each row block packs B again anyway, so it may as well be a task of its own.
    best.rows = round_up(best.row_block, best.part_rows);
    plan_blocks(x, best);
  }
  // Give each worker one band of rows. The kernels before and after divide the rows in the same
  // way, so the data stays in one core's caches. The price is that each worker packs all of B.
  best.bands =
      x.batches * best.k_splits == 1 && x.m >= kLowestBand * best.workers ? best.workers : 1;
  return best;
}

}  // namespace onnxgrad::cpu
