// A task packs blocks of the right operand into its second-level cache, and streams the left past.
#include "cpu/gemm.hpp"

#include "core/thread_pool.hpp"
#include "cpu/gemm_plan.hpp"
#include "cpu/handover.hpp"
#include "cpu/prologue.hpp"

namespace onnxgrad::cpu {
namespace {

struct Product {
  std::unique_ptr<Operands> operands;
  GemmPlan plan;
};

/// One task's share of a product.
struct Share {
  const Frame& frame;
  const Operands& operands;
  const GemmPlan& plan;
  int worker;
  int64_t batch;
  Range rows, columns, depth;
  int64_t split = 0;
  int64_t right_number = 0;  // Tasks with the same one have the same share of the right operand.
};

std::vector<Product> planned(const Setting& setting, Products all) {
  std::vector<Product> products;
  for (std::unique_ptr<Operands>& operands : all) {
    const GemmPlan plan = plan_gemm(*operands, setting.simd, setting.workers);
    products.push_back({std::move(operands), plan});
  }
  return products;
}

class Gemm : public Kernel {
 public:
  Gemm(const Setting& setting, Products operands)
      : simd_(setting.simd),
        left_view_(setting.step.inputs[0]),
        prologue_(Prologue::of(setting, *this)),
        products_(planned(setting, std::move(operands))),
        sink_(setting, *this, largest(products_, [](const Product& p) { return p.plan.parts; })),
        handover_(setting.workers) {
    gathered_ = {worker_bytes, largest(products_, [&](const Product& p) {
                   return prologue_ ? p.plan.strip_rows * p.plan.depth_block
                                    : p.operands->left_size(p.plan.strip_rows, p.plan.depth_block);
                 })};
    left_ = {worker_bytes, largest(products_, [](const Product& p) {
               return p.operands->multiplier.left_size(p.plan.strip_rows, p.plan.depth_block);
             })};
    right_ = {worker_bytes, largest(products_, [](const Product& p) {
                return ceil_div(p.plan.packed_depth, p.plan.depth_block) *
                       p.operands->multiplier.right_size(p.plan.depth_block, p.plan.columns);
              })};
    sums_ = {worker_bytes, largest(products_, [](const Product& p) {
                             return p.plan.row_block * p.plan.columns;
                           }) + kMostLanes};
    partials_ = {shared_bytes, largest(products_, [&](const Product& p) {
                   return p.plan.splits > 1 ? p.plan.splits * partial_size(*p.operands) + kMostLanes
                                            : 0;
                 })};
  }

  void run(const Frame& frame) override {
    if (prologue_) prologue_->begin(frame);
    sink_.begin(frame);
    for (const Product& product : products_) run(frame, *product.operands, product.plan);
    sink_.finish(frame);
  }

 private:
  int64_t partial_size(const Operands& operands) const {
    return operands.batches * operands.rows * simd_.padded(operands.columns);
  }
  float* partial(const Share& share, int64_t split) const {
    return partials_.in(share.frame.shared_scratch) + split * partial_size(share.operands) +
           (share.batch * share.operands.rows + share.rows.first) *
               simd_.padded(share.operands.columns) +
           share.columns.first;
  }

  void run(const Frame& frame, const Operands& operands, const GemmPlan& plan) {
    const int64_t row_tasks = ceil_div(operands.rows, plan.rows);
    const int64_t column_tasks = ceil_div(operands.columns, plan.columns);
    const int64_t right_shares = operands.batches * plan.splits * column_tasks;
    const int64_t tasks = right_shares * row_tasks;
    const auto share_of = [&](int64_t task, int worker) -> Share {
      const auto take = [&](int64_t count) { return std::exchange(task, task / count) % count; };
      const int64_t band = ((task / right_shares + 1) * plan.bands - 1) / row_tasks;
      const int64_t first = row_tasks * band / plan.bands,
                    end = row_tasks * (band + 1) / plan.bands;
      task -= first * right_shares;
      const Range rows = Range{0, operands.rows}.piece(first + take(end - first), plan.rows);
      const int64_t right_number = task;
      const Range columns = Range{0, operands.columns}.piece(take(column_tasks), plan.columns);
      const int64_t split = take(plan.splits);
      const Range depth = Range{0, operands.depth}.piece(split, plan.split_depth);
      return {frame, operands, plan, worker, task, rows, columns, depth, split, right_number};
    };
    for (int worker = 0; worker < plan.workers; ++worker) *held_.in(frame.scratch_of(worker)) = -1;
    std::atomic<int64_t> begun = 0;
    parallel_for(tasks, plan.workers, [&](int64_t task, int worker) {
      if (plan.hands_over) ++begun;
      const Share next = share_of(std::min(task + 1, tasks - 1), worker);
      compute(task, share_of(task, worker), task + 1 < tasks ? &next : nullptr);
      // What is handed over stays in its first worker's scratch, which no new task may then use.
      while (plan.hands_over && begun == tasks) {
        const std::optional<Stint> stint = handover_.take(plan.part_rows, plan.taking_rows);
        if (!stint) break;
        walk(share_of(stint->task, worker), *stint, false, true, {});
      }
    });
    if (plan.splits == 1) return;
    parallel_for(operands.batches * plan.parts, plan.workers, [&](int64_t task, int worker) {
      const Range rows = Range{0, operands.rows}.piece(task % plan.parts, plan.part_rows);
      const Share share{
          frame, operands, plan, worker, task / plan.parts, rows, {0, operands.columns}, {}};
      const int64_t pitch = simd_.padded(operands.columns);
      for (int64_t split = 1; split < plan.splits; ++split) {
        simd_.sum_floats(partial(share, 0), partial(share, split), {1, rows.count * pitch, 0, 1});
      }
      emit(share, rows, partial(share, 0), pitch);
    });
  }

  /// The block of rows that a worker will most likely come to next.
  struct Coming {
    const Share* share = nullptr;
    Range rows{};
    bool packs = false;  // Its right operand.
  };

  /// `next` is the task that this worker will most likely take after it.
  void compute(int64_t task, const Share& share, const Share* next) {
    std::byte* const scratch = share.frame.scratch_of(share.worker);
    const GemmPlan& plan = share.plan;
    const int64_t width = simd_.padded(share.columns.count);
    Lines<float> target;  // Where the task's rows go, unless through the expression.
    if (plan.splits > 1) {
      target = {partial(share, share.split), simd_.padded(share.operands.columns)};
    } else if (float* direct = sink_.direct_target(share.frame); direct != nullptr) {
      const Rows rows = share.operands.result(share.batch, share.rows.first);
      if (rows.count >= share.rows.count && width == share.columns.count)
        target = {direct + rows.index + share.columns.first, rows.pitch};
    }
    const bool emits = target.first == nullptr, is_resident = plan.is_resident();
    const bool is_held =
        std::exchange(*held_.in(scratch), share.right_number) == share.right_number;
    const int64_t slabs = std::max<int64_t>(ceil_div(share.depth.count, plan.depth_block), 1);
    for (int64_t block = 0; block * plan.row_block < share.rows.count; ++block) {
      Coming coming{&share, share.rows.piece(block + 1, plan.row_block), !is_resident};
      const bool is_last = coming.rows.count == 0;
      if (is_last && next != nullptr) {
        coming = {next, next->rows.piece(0, plan.row_block),
                  !is_resident || next->right_number != share.right_number};
      }
      const Lines<float> sums = emits ? Lines<float>{sums_.in(scratch), width}
                                      : Lines<float>{target[block * plan.row_block], target.pitch};
      // A later block of the task would need the sums' place, and go on with the same parts.
      const bool offers = plan.hands_over && is_last;
      walk(share, {task, share.rows.piece(block, plan.row_block), 0, slabs, sums, emits},
           is_resident && (block > 0 || is_held), offers, coming);
    }
  }

  void walk(const Share& share, Stint stint, bool is_packed, bool offers, const Coming& coming) {
    const GemmPlan& plan = share.plan;
    const Multiplier& multiplier = share.operands.multiplier;
    if (offers) handover_.offer(share.worker, stint);
    Multiplication job{};
    job.columns = share.columns.count;
    job.c_pitch = stint.sums.pitch;
    for (int64_t slab = -1; offers ? handover_.advance(share.worker, plan.strip_rows, stint)
                                   : stint.advance(plan.strip_rows);) {
      const Range strip = stint.strip, depth = share.depth.piece(stint.slab, plan.depth_block);
      if (std::exchange(slab, stint.slab) != stint.slab) {
        const int64_t size = multiplier.right_size(plan.depth_block, share.columns.count);
        float* const packed = right_.in(share.frame.scratch_of(share.worker));
        fetch_right(share, depth, packed + (plan.is_resident() ? slab * size : 0), is_packed, job);
      }
      fetch_left(share, strip, depth, job);
      job.accumulate = slab > 0;
      job.c = stint.sums[strip.first - stint.rows.first];
      Ahead ahead;
      job.ahead = &ahead;
      if (multiplier.fetches_ahead()) {
        announce_result(share, stint, ahead);
        announce_next(share, stint, is_packed, coming, ahead);
      }
      multiplier.multiply(job);
      if (stint.emits && slab + 1 == stint.slabs) emit(share, strip, job.c, job.c_pitch);
    }
  }

  /// For an operand that a prologue makes, which has no gaps.
  Runs elements_of_left(Range rows, Range depth) const {
    const int64_t row_stride = left_view_.strides[0], depth_stride = left_view_.strides[1];
    const int64_t first = rows.first * row_stride + depth.first * depth_stride;
    return depth_stride == 1 ? Runs{first, depth.count, rows.count, row_stride}
                             : Runs{first, rows.count, depth.count, depth_stride};
  }

  void fetch_left(const Share& share, Range rows, Range depth, Multiplication& job) const {
    std::byte* const scratch = share.frame.scratch_of(share.worker);
    float* const gathered = gathered_.in(scratch);
    Panel left{};
    if (prologue_) {
      prologue_->make(share.frame, share.worker, elements_of_left(rows, depth), gathered);
      left.matrix =
          left_view_.strides[1] == 1
              ? Matrix::of_floats(gathered, rows.count, depth.count, depth.count)
              : Matrix::of_floats(gathered, depth.count, rows.count, rows.count).transposed();
    } else {
      left = share.operands.left(share.frame, share.batch, rows, depth, gathered);
    }
    share.operands.multiplier.set_left(left.matrix, left_.in(scratch), job);
    job.a_places = left.places;
  }

  void announce_left(const Share& share, Range rows, Range depth, Ahead& ahead) const {
    prologue_ ? prologue_->announce(elements_of_left(rows, depth), ahead)
              : share.operands.announce_left(share.frame, share.batch, rows, depth, ahead);
  }

  static Matrix right_of(const Share& share, Range depth) {
    return share.operands.right_block(share.frame, share.batch, depth, share.columns);
  }

  void announce_result(const Share& share, const Stint& stint, Ahead& ahead) const {
    // After tiles, the expression fetches for itself.
    const bool is_needed = share.operands.multiplier.has_tiles()
                               ? !stint.emits && share.plan.splits == 1 && stint.slab == 0
                               : stint.emits && stint.slab + 1 == stint.slabs;
    if (!is_needed) return;
    const Rows place = share.operands.result(share.batch, stint.strip.first);
    if (place.count < stint.strip.count) return;
    sink_.announce(
        {place.index + share.columns.first, share.columns.count, stint.strip.count, place.pitch},
        ahead);
  }

  /// The next strip of the left operand, and one strip's share of the next block to pack.
  void announce_next(const Share& share, const Stint& stint, bool is_packed, const Coming& coming,
                     Ahead& ahead) const {
    const GemmPlan& plan = share.plan;
    const bool is_last_slab = stint.slab + 1 == stint.slabs;
    const Coming next = is_last_slab ? coming : Coming{&share, stint.rows, !is_packed};
    const Range rest{stint.strip.end(), stint.rows.end() - stint.strip.end()};
    if (rest.count > 0) {
      announce_left(share, rest.piece(0, plan.strip_rows),
                    share.depth.piece(stint.slab, plan.depth_block), ahead);
    }
    if (next.rows.count == 0) return;
    const Range depth =
        next.share->depth.piece(is_last_slab ? 0 : stint.slab + 1, plan.depth_block);
    if (rest.count == 0)
      announce_left(*next.share, next.rows.piece(0, plan.strip_rows), depth, ahead);
    if (!next.packs) return;
    const auto line_at = [&](int64_t row) {
      return depth.first + depth.count * (row - stint.rows.first) / stint.rows.count;
    };
    const int64_t first = line_at(stint.strip.first), end = line_at(stint.strip.end());
    if (end > first) right_of(*next.share, {first, end - first}).announce(ahead);
  }

  void fetch_right(const Share& share, Range depth, float* packed, bool is_packed,
                   Multiplication& job) const {
    const Multiplier& multiplier = share.operands.multiplier;
    multiplier.set_right(packed, depth.count, job);
    if (depth.count == 0) return;
    const Matrix matrix = right_of(share, depth);
    if (matrix.block.rows == depth.count && share.operands.reads_in_place(matrix)) {
      job.b = static_cast<const float*>(matrix.data);
      job.b_pitch = matrix.block.row_stride;
    } else if (!is_packed) {
      share.operands.pack_right(share.frame, share.batch, depth, share.columns, multiplier, 0,
                                depth.count, packed);
    }
  }

  void emit(const Share& share, Range rows, float* sums, int64_t pitch) const {
    const int64_t columns = share.columns.count;
    for (int64_t row = rows.first; row < rows.end();) {
      const int64_t part = divide(row, share.plan.part_rows).quotient;
      const Rows place = share.operands.result(share.batch, row);
      const int64_t count =
          std::min({place.count, rows.end() - row, (part + 1) * share.plan.part_rows - row});
      sink_.take(share.frame, share.worker, part,
                 {place.index + share.columns.first, columns, count, place.pitch}, sums, pitch);
      sums += count * pitch;
      row += count;
    }
  }

  const Simd& simd_;
  const ir::View& left_view_;
  std::unique_ptr<Prologue> prologue_;
  std::vector<Product> products_;
  Interpreter sink_;
  Handover handover_;
  Scratch<float> gathered_, left_, right_, sums_, partials_;
  Scratch<int64_t> held_{worker_bytes, 1};  // Which share of the right operand is in `right_`.
};

}  // namespace

bool Operands::reads_in_place(const Matrix& matrix) const {
  const Simd& simd = multiplier.simd();
  const int64_t stride = matrix.block.row_stride;
  if (multiplier.form() != Multiplier::Floats || matrix.dtype != DType::Float32 ||
      matrix.rounding != DType::Undefined || matrix.block.column_stride != 1 ||
      matrix.block.columns % simd.lanes != 0 || stride <= 0)
    return false;
  const bool spreads = stride <= 256 || (stride < 1024 && stride % 256 != 0);
  return stride <= simd.panel_columns || rows <= (spreads ? 96 : 6);
}

Matrix Operands::right_block(const Frame& frame, int64_t batch, Range lines,
                             Range column_range) const {
  const Matrix matrix = right(frame, batch, lines.first);
  return matrix.part({0, std::min(matrix.block.rows, lines.count)}, column_range);
}

void Operands::pack_right(const Frame& frame, int64_t batch, Range lines, Range column_range,
                          const Multiplier& form, int64_t first, int64_t packed_rows,
                          float* packed) const {
  constexpr int64_t kWidth = 64;
  const int64_t step = form.depth_step();
  for (int64_t done = 0, count = 0; done < lines.count; done += count) {
    const Range rest{lines.first + done, lines.count - done};
    const Matrix matrix = right_block(frame, batch, rest, column_range);
    count = matrix.block.rows == rest.count ? rest.count : matrix.block.rows & -step;
    if (count > 0) {
      form.pack_right(matrix.part({0, count}, {0, column_range.count}), first + done, packed_rows,
                      packed);
      continue;
    }
    // The rows of this step are not evenly spaced.
    count = std::min(step, rest.count);
    for (int64_t index = 0; index * kWidth < column_range.count; ++index) {
      const Range some = column_range.piece(index, kWidth);
      alignas(kAlignment) float values[Amx::kDepth * kWidth];
      Matrix joined = Matrix::of_floats(values, count, some.count, kWidth);
      joined.rounding = matrix.rounding;
      for (int64_t row = 0; row < count;) {
        const Matrix part = right_block(frame, batch, {rest.first + row, count - row}, some);
        form.simd().load_block(part.dtype, part.data, part.block, values + row * kWidth, kWidth);
        row += part.block.rows;
      }
      form.pack_right(joined, first + done, packed_rows,
                      packed + form.right_size(packed_rows, index * kWidth));
    }
  }
}

std::unique_ptr<Kernel> gemm_kernel(const Setting& setting, Products products) {
  return std::make_unique<Gemm>(setting, std::move(products));
}

}  // namespace onnxgrad::cpu
