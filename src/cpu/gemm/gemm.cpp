// The GEMM driver. From the outside in, its loops go over tasks (`run`), row blocks (`compute`),
// and KC blocks and MC blocks (`multiply`), around the microkernel. gemm_plan.cpp chooses their
// sizes.
#include "cpu/gemm/gemm.hpp"

#include <cstring>

#include "core/thread_pool.hpp"
#include "cpu/expression/prologue.hpp"
#include "cpu/gemm/gemm_plan.hpp"
#include "cpu/gemm/split_k.hpp"

namespace onnxgrad::cpu {
namespace {

struct PlannedGemm {
  std::unique_ptr<GemmOperands> operands;
  GemmPlan plan;
  SplitK split_k{};  // Its partial results are [batches * M, N padded to whole vectors].
};

/// One task: a tile of C, summed over one split-K range of K.
struct GemmTask {
  const Frame& frame;
  const GemmOperands& operands;
  const GemmPlan& plan;
  const SplitK& split_k;
  int worker;
  int64_t batch;
  Range rows, columns, depth;
  int64_t split = 0;
  int64_t b_block_number = 0;  // Tasks with the same number use the same block of B.
};

std::vector<PlannedGemm> planned(const KernelSpec& spec, Gemms all) {
  std::vector<PlannedGemm> products;
  for (std::unique_ptr<GemmOperands>& operands : all) {
    const GemmPlan plan = plan_gemm(*operands, spec.simd, spec.workers);
    products.push_back({std::move(operands), plan});
  }
  return products;
}

/// How many rows are left without those at the end that are all zeros. It reads those, and one
/// more.
int64_t rows_before_zeros(const Matrix& matrix) {
  constexpr int64_t kFewestRows = 32;
  int64_t rows = matrix.block.rows;
  if (rows < kFewestRows || matrix.block.column_stride != 1 || size_of(matrix.dtype) < 2)
    return rows;
  const size_t size = size_of(matrix.dtype), bytes = matrix.block.columns * size;
  // A product with zero may be -0.
  const uint32_t magnitudes = size == 2 ? 0x7FFF7FFF : 0x7FFFFFFF;
  for (; rows > 0 && bytes % 4 == 0; --rows) {
    const auto* row = static_cast<const std::byte*>(matrix.part({rows - 1, 1}, {0, 0}).data);
    uint32_t any = 0;
    for (size_t at = 0; at < bytes; at += 4) {
      uint32_t word = 0;
      std::memcpy(&word, row + at, 4);
      any |= word;
    }
    if ((any & magnitudes) != 0) break;
  }
  return rows;
}

class Gemm : public Kernel {
 public:
  Gemm(const KernelSpec& spec, Gemms operands)
      : simd_(spec.simd),
        a_view_(spec.launch.inputs[0]),
        prologue_(Prologue::of(spec, *this)),
        gemms_(planned(spec, std::move(operands))),
        epilogue_(spec, *this, largest(gemms_, [](const PlannedGemm& p) { return p.plan.parts; })) {
    gathered_ = {worker_bytes, largest(gemms_, [&](const PlannedGemm& p) {
                   return prologue_ ? p.plan.mc * p.plan.kc
                                    : p.operands->a_size(p.plan.mc, p.plan.kc);
                 })};
    packed_a_ = {worker_bytes, largest(gemms_, [](const PlannedGemm& p) {
                   return p.operands->microkernel.a_size(p.plan.mc, p.plan.kc);
                 })};
    packed_b_ = {worker_bytes, largest(gemms_, [](const PlannedGemm& p) {
                   return ceil_div(p.plan.packed_depth, p.plan.kc) *
                          p.operands->microkernel.b_size(p.plan.kc, p.plan.columns);
                 })};
    sums_ = {worker_bytes, largest(gemms_, [](const PlannedGemm& p) {
                             return p.plan.row_block * p.plan.columns;
                           }) + kMostLanes};
    // The GEMMs run one after another, so their partial results can take the same memory.
    const size_t start = shared_bytes;
    for (auto& [gemm, plan, split_k] : gemms_) {
      if (plan.k_splits == 1) continue;
      size_t end = start;
      split_k = {end, plan.k_splits, gemm->batches * gemm->m * simd_.padded(gemm->n)};
      shared_bytes = std::max(shared_bytes, end);
    }
  }

  void run(const Frame& frame) override {
    if (prologue_) prologue_->begin(frame);
    epilogue_.begin(frame);
    for (const PlannedGemm& product : gemms_) run(frame, product);
    epilogue_.finish(frame);
  }

 private:
  /// Rows of zeros at the end of A or B, such as the spare rows of packed tokens and their
  /// gradients, are not multiplied.
  void run(const Frame& frame, const PlannedGemm& product) {
    const GemmOperands& operands = *product.operands;
    const GemmPlan& plan = product.plan;
    int64_t m = operands.m, k = operands.k;
    if (operands.has_spare_rows && !prologue_) {
      m = rows_before_zeros(operands.a_panel(frame, 0, {0, m}, {0, k}, nullptr).matrix);
      k = std::min(
          k, round_up(rows_before_zeros(operands.b_rows(frame, 0, 0)), operands.microkernel.kr()));
    }
    used_rows_ = m;
    // One part of the rows is never divided between tasks.
    const int64_t split = std::min(round_up(m, plan.part_rows), operands.m);
    run_tasks(frame, product, {0, split}, k);
    run_tasks(frame, product, {split, operands.m - split}, 0);
    if (plan.k_splits > 1) add_partial_results(frame, product);
  }

  /// Computes those rows of C, from the first `k` elements along K.
  void run_tasks(const Frame& frame, const PlannedGemm& product, Range all_rows, int64_t k) {
    if (all_rows.count == 0) return;
    const GemmOperands& operands = *product.operands;
    const GemmPlan& plan = product.plan;
    // Fewer rows than were planned for are still divided among as many workers.
    const int64_t sharers = std::min<int64_t>(ceil_div(operands.m, plan.rows), plan.workers);
    const int64_t most_rows = std::min(plan.rows, ceil_div(all_rows.count, sharers));
    const int64_t task_rows = all_rows.count == operands.m
                                  ? plan.rows
                                  : even_length(all_rows.count, most_rows, plan.part_rows);
    const int64_t row_tasks = ceil_div(all_rows.count, task_rows);
    const int64_t bands = std::min(plan.bands, row_tasks);
    const int64_t column_tasks = ceil_div(operands.n, plan.columns);
    const int64_t b_blocks = operands.batches * plan.k_splits * column_tasks;
    const int64_t tasks = b_blocks * row_tasks;
    // Tasks are numbered by band, batch, K split, column block and row block, with the last varying
    // fastest. So consecutive tasks reuse one packed block of B.
    const auto task_of = [&](int64_t number, int worker) -> GemmTask {
      const auto take = [&](int64_t count) {
        return std::exchange(number, number / count) % count;
      };
      const int64_t band = ((number / b_blocks + 1) * bands - 1) / row_tasks;
      const int64_t first = row_tasks * band / bands, end = row_tasks * (band + 1) / bands;
      number -= first * b_blocks;
      const Range rows = all_rows.piece(first + take(end - first), task_rows);
      const int64_t b_block_number = number;
      const Range columns = Range{0, operands.n}.piece(take(column_tasks), plan.columns);
      const int64_t split = take(plan.k_splits);
      const Range depth = Range{0, k}.piece(split, plan.k_per_split);
      return {frame, operands, plan,  product.split_k, worker,        number,
              rows,  columns,  depth, split,           b_block_number};
    };
    for (int worker = 0; worker < plan.workers; ++worker) *held_.in(frame.scratch_of(worker)) = -1;
    parallel_for(tasks, plan.workers, [&](int64_t number, int worker) {
      const GemmTask next = task_of(std::min(number + 1, tasks - 1), worker);
      compute(task_of(number, worker), number + 1 < tasks ? &next : nullptr);
    });
  }

  void add_partial_results(const Frame& frame, const PlannedGemm& product) {
    const GemmOperands& operands = *product.operands;
    const GemmPlan& plan = product.plan;
    const int64_t pitch = simd_.padded(operands.n);
    const auto rows_of = [&](int64_t tile) {
      return Range{0, operands.m}.piece(tile % plan.parts, plan.part_rows);
    };
    product.split_k.reduce(
        frame, simd_, operands.batches * plan.parts, plan.workers,
        [&](int64_t tile) -> Runs {
          return {(tile / plan.parts * operands.m + rows_of(tile).first) * pitch,
                  rows_of(tile).count * pitch};
        },
        [&](int64_t tile, int worker, float* totals) {
          emit_block(epilogue_, frame, worker,
                     {operands, tile / plan.parts, rows_of(tile), {0, operands.n}, {totals, pitch}},
                     in_part(tile % plan.parts));
        });
  }

  /// Where `multiply` is in its loops over the KC blocks and MC blocks of one row block.
  struct Position {
    Range rows;
    int64_t kc_blocks;
    Lines<float> sums;  // Where C is accumulated for `rows`.
    bool emits;         // The sums are yet to go through the epilogue.
    int64_t kc_block = 0;
    Range mc_block{};
  };

  /// The row block that a worker will most likely compute next, for prefetching.
  struct Coming {
    const GemmTask* task = nullptr;
    Range rows{};
    bool packs = false;  // It will have to pack B.
  };

  /// Runs one task, a row block at a time. `next` is the task that this worker will most likely
  /// take after it, or null.
  void compute(const GemmTask& task, const GemmTask* next) {
    std::byte* const scratch = task.frame.scratch_of(task.worker);
    const GemmPlan& plan = task.plan;
    const int64_t width = simd_.padded(task.columns.count);
    // C goes straight to a split-K partial result, or to the output if the epilogue would only
    // store it. Otherwise this stays null, and C goes through scratch to the epilogue.
    Lines<float> target;
    if (plan.k_splits > 1) {
      target = {task.split_k.partial(task.frame, task.split), simd_.padded(task.operands.n)};
      target.first = target[task.batch * task.operands.m + task.rows.first] + task.columns.first;
    } else if (float* direct = epilogue_.direct_target(task.frame); direct != nullptr) {
      const Rows rows = task.operands.result(task.batch, task.rows.first);
      if (rows.count >= task.rows.count && width == task.columns.count)
        target = {direct + rows.index + task.columns.first, rows.pitch};
    }
    const bool emits = target.first == nullptr, is_resident = plan.is_resident();
    const bool is_held =
        std::exchange(*held_.in(scratch), task.b_block_number) == task.b_block_number;
    const int64_t kc_blocks = std::max<int64_t>(ceil_div(task.depth.count, plan.kc), 1);
    for (int64_t block = 0; block * plan.row_block < task.rows.count; ++block) {
      Coming coming{&task, task.rows.piece(block + 1, plan.row_block), !is_resident};
      const bool is_last = coming.rows.count == 0;
      if (is_last && next != nullptr) {
        coming = {next, next->rows.piece(0, plan.row_block),
                  !is_resident || next->b_block_number != task.b_block_number};
      }
      const Lines<float> sums = emits ? Lines<float>{sums_.in(scratch), width}
                                      : Lines<float>{target[block * plan.row_block], target.pitch};
      multiply(task, {task.rows.piece(block, plan.row_block), kc_blocks, sums, emits},
               is_resident && (block > 0 || is_held), coming);
    }
  }

  /// The loops over KC and MC for some rows of a task. With `is_packed`, B is in scratch already.
  void multiply(const GemmTask& task, Position at, bool is_packed, const Coming& coming) const {
    const GemmPlan& plan = task.plan;
    const Microkernel& microkernel = task.operands.microkernel;
    float* const packed = packed_b_.in(task.frame.scratch_of(task.worker));
    const int64_t packed_size = microkernel.b_size(plan.kc, task.columns.count);
    MicrokernelArgs job{};
    job.n = task.columns.count;
    job.ldc = at.sums.pitch;
    for (; at.kc_block < at.kc_blocks; ++at.kc_block) {
      const Range depth = task.depth.piece(at.kc_block, plan.kc);
      fetch_b(task, depth, packed + (plan.is_resident() ? at.kc_block * packed_size : 0), is_packed,
              job);
      for (int64_t index = 0; index * plan.mc < at.rows.count; ++index) {
        at.mc_block = at.rows.piece(index, plan.mc);
        const int64_t used = depth.count == 0 ? 0
                                              : std::clamp<int64_t>(used_rows_ - at.mc_block.first,
                                                                    0, at.mc_block.count);
        job.accumulate = at.kc_block > 0;
        job.c = at.sums[index * plan.mc];
        Prefetcher prefetcher;
        job.prefetcher = &prefetcher;
        if (used > 0) {
          fetch_a(task, {at.mc_block.first, used}, depth, job);
          if (microkernel.prefetches()) {
            prefetch_result(task, at, prefetcher);
            prefetch_next(task, at, is_packed, coming, prefetcher);
          }
          microkernel.multiply(job);
        }
        for (int64_t row = used; !job.accumulate && row < at.mc_block.count; ++row)
          std::fill_n(job.c + row * job.ldc, simd_.padded(job.n), 0.0F);
        if (at.emits && at.kc_block + 1 == at.kc_blocks) emit(task, at.mc_block, job.c, job.ldc);
      }
    }
  }

  /// The linear indices of A[rows, depth], for an A that a prologue computes. Such an A is
  /// contiguous, in row-major or column-major order.
  Runs elements_of_a(Range rows, Range depth) const {
    const int64_t row_stride = a_view_.strides[0], depth_stride = a_view_.strides[1];
    const int64_t first = rows.first * row_stride + depth.first * depth_stride;
    return depth_stride == 1 ? Runs{first, depth.count, rows.count, row_stride}
                             : Runs{first, rows.count, depth.count, depth_stride};
  }

  /// Makes A[rows, depth] the A of `job`, after computing, gathering or packing it as needed.
  void fetch_a(const GemmTask& task, Range rows, Range depth, MicrokernelArgs& job) const {
    std::byte* const scratch = task.frame.scratch_of(task.worker);
    float* const gathered = gathered_.in(scratch);
    Panel left{};
    if (prologue_) {
      prologue_->make(task.frame, task.worker, elements_of_a(rows, depth), gathered);
      left.matrix =
          a_view_.strides[1] == 1
              ? Matrix::of_floats(gathered, rows.count, depth.count, depth.count)
              : Matrix::of_floats(gathered, depth.count, rows.count, rows.count).transposed();
    } else {
      left = task.operands.a_panel(task.frame, task.batch, rows, depth, gathered);
    }
    task.operands.microkernel.set_a(left.matrix, packed_a_.in(scratch), job);
    job.a_places = left.places;
  }

  void prefetch_a(const GemmTask& task, Range rows, Range depth, Prefetcher& prefetcher) const {
    prologue_ ? prologue_->prefetch(elements_of_a(rows, depth), prefetcher)
              : task.operands.prefetch_a(task.frame, task.batch, rows, depth, prefetcher);
  }

  static Matrix b_of(const GemmTask& task, Range depth) {
    return task.operands.b_block(task.frame, task.batch, depth, task.columns);
  }

  void prefetch_result(const GemmTask& task, const Position& at, Prefetcher& prefetcher) const {
    // With AMX the epilogue does its own prefetching, so only a result that bypasses it is queued
    // here.
    const bool is_needed = task.operands.microkernel.uses_amx()
                               ? !at.emits && task.plan.k_splits == 1 && at.kc_block == 0
                               : at.emits && at.kc_block + 1 == at.kc_blocks;
    if (!is_needed) return;
    const Rows place = task.operands.result(task.batch, at.mc_block.first);
    if (place.count < at.mc_block.count) return;
    epilogue_.prefetch(
        {place.index + task.columns.first, task.columns.count, at.mc_block.count, place.pitch},
        prefetcher);
  }

  /// Queues the next MC block of A, and a slice of the next block of B to be packed. The slices
  /// spread that block evenly over the MC blocks of this KC block.
  void prefetch_next(const GemmTask& task, const Position& at, bool is_packed, const Coming& coming,
                     Prefetcher& prefetcher) const {
    const GemmPlan& plan = task.plan;
    const bool is_last_kc_block = at.kc_block + 1 == at.kc_blocks;
    const Coming next = is_last_kc_block ? coming : Coming{&task, at.rows, !is_packed};
    const Range rest{at.mc_block.end(), at.rows.end() - at.mc_block.end()};
    if (rest.count > 0) {
      prefetch_a(task, rest.piece(0, plan.mc), task.depth.piece(at.kc_block, plan.kc), prefetcher);
    }
    if (next.rows.count == 0) return;
    const Range depth = next.task->depth.piece(is_last_kc_block ? 0 : at.kc_block + 1, plan.kc);
    if (rest.count == 0) prefetch_a(*next.task, next.rows.piece(0, plan.mc), depth, prefetcher);
    if (!next.packs) return;
    const auto line_at = [&](int64_t row) {
      return depth.first + depth.count * (row - at.rows.first) / at.rows.count;
    };
    const int64_t first = line_at(at.mc_block.first), end = line_at(at.mc_block.end());
    if (end > first) b_of(*next.task, {first, end - first}).prefetch(prefetcher);
  }

  /// Makes the task's columns of B[depth, :] the B of `job`: in place if possible, and otherwise in
  /// `packed`, which is filled unless `is_packed`.
  void fetch_b(const GemmTask& task, Range depth, float* packed, bool is_packed,
               MicrokernelArgs& job) const {
    const Microkernel& microkernel = task.operands.microkernel;
    microkernel.set_b(packed, depth.count, job);
    if (depth.count == 0) return;
    const Matrix matrix = b_of(task, depth);
    if (matrix.block.rows == depth.count && task.operands.reads_in_place(matrix)) {
      job.b = static_cast<const float*>(matrix.data);
      job.ldb = matrix.block.row_stride;
    } else if (!is_packed) {
      task.operands.pack_b(task.frame, task.batch, depth, task.columns, microkernel, 0, depth.count,
                           packed);
    }
  }

  /// Runs the epilogue on finished rows of C.
  void emit(const GemmTask& task, Range rows, float* sums, int64_t pitch) const {
    const auto part_of = [&, part_rows = task.plan.part_rows](int64_t row) {
      const int64_t part = divide(row, part_rows).quotient;
      return ReductionPart{part, (part + 1) * part_rows};
    };
    emit_block(epilogue_, task.frame, task.worker,
               {task.operands, task.batch, rows, task.columns, {sums, pitch}}, part_of);
  }

  const Simd& simd_;
  const ir::View& a_view_;
  std::unique_ptr<Prologue> prologue_;
  std::vector<PlannedGemm> gemms_;
  ExpressionRunner epilogue_;
  int64_t used_rows_ = 0;  // Of the GEMM that is running: A has only zeros from this row on.
  // A as im2col or the prologue makes it, packed A, packed B, and C.
  Scratch<float> gathered_, packed_a_, packed_b_, sums_;
  Scratch<int64_t> held_{worker_bytes, 1};  // The `b_block_number` of the block in `packed_b_`.
};

}  // namespace

bool GemmOperands::reads_in_place(const Matrix& matrix) const {
  const Simd& simd = microkernel.simd();
  const int64_t stride = matrix.block.row_stride;
  if (microkernel.form() != Microkernel::Fma || matrix.dtype != DType::Float32 ||
      matrix.rounding != DType::Undefined || matrix.block.column_stride != 1 ||
      matrix.block.columns % simd.lanes != 0 || stride <= 0)
    return false;
  const bool spreads = stride <= 256 || (stride < 1024 && stride % 256 != 0);
  return stride <= simd.panel_columns || m <= (spreads ? 96 : 6);
}

Matrix GemmOperands::b_block(const Frame& frame, int64_t batch, Range lines,
                             Range column_range) const {
  const Matrix matrix = b_rows(frame, batch, lines.first);
  return matrix.part({0, std::min(matrix.block.rows, lines.count)}, column_range);
}

void GemmOperands::pack_b(const Frame& frame, int64_t batch, Range lines, Range column_range,
                          const Microkernel& form, int64_t first, int64_t packed_rows,
                          float* packed) const {
  constexpr int64_t kWidth = 64;
  const int64_t step = form.kr();
  for (int64_t done = 0, count = 0; done < lines.count; done += count) {
    const Range rest{lines.first + done, lines.count - done};
    const Matrix matrix = b_block(frame, batch, rest, column_range);
    count = matrix.block.rows == rest.count ? rest.count : matrix.block.rows & -step;
    if (count > 0) {
      form.pack_b(matrix.part({0, count}, {0, column_range.count}), first + done, packed_rows,
                  packed);
      continue;
    }
    // The microkernel packs KR rows together, and these are not evenly spaced. So they are first
    // copied into one buffer.
    count = std::min(step, rest.count);
    for (int64_t index = 0; index * kWidth < column_range.count; ++index) {
      const Range some = column_range.piece(index, kWidth);
      alignas(kAlignment) float values[Amx::kDepth * kWidth];
      Matrix joined = Matrix::of_floats(values, count, some.count, kWidth);
      joined.rounding = matrix.rounding;
      for (int64_t row = 0; row < count;) {
        const Matrix part = b_block(frame, batch, {rest.first + row, count - row}, some);
        form.simd().load_block(part.dtype, part.data, part.block, values + row * kWidth, kWidth);
        row += part.block.rows;
      }
      form.pack_b(joined, first + done, packed_rows,
                  packed + form.b_size(packed_rows, index * kWidth));
    }
  }
}

std::unique_ptr<Kernel> gemm_kernel(const KernelSpec& spec, Gemms products) {
  return std::make_unique<Gemm>(spec, std::move(products));
}

}  // namespace onnxgrad::cpu
