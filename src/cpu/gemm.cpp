// A task packs blocks of the right operand into its second-level cache, and streams the left past.
#include "cpu/gemm.hpp"

#include <cstring>

#include "core/convert.hpp"
#include "cpu/gemm_plan.hpp"
#include "cpu/prologue.hpp"
#include "cpu/thread_pool.hpp"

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

std::vector<Product> planned(const Setting& setting, std::vector<std::unique_ptr<Operands>> all) {
  std::vector<Product> products;
  for (std::unique_ptr<Operands>& operands : all) {
    const GemmPlan plan = plan_gemm(*operands, setting.simd, setting.workers);
    products.push_back({std::move(operands), plan});
  }
  return products;
}

class Gemm : public Kernel {
 public:
  Gemm(const Setting& setting, std::vector<std::unique_ptr<Operands>> operands)
      : simd_(setting.simd),
        left_view_(setting.step.inputs[0]),
        prologue_(Prologue::of(setting, *this)),
        products_(planned(setting, std::move(operands))),
        sink_(setting, *this, largest([](const Product& p) { return p.plan.parts; })) {
    left_ = {worker_bytes, largest([](const Product& p) {
               return p.operands->left_size(kPanelRows, p.plan.depth_block);
             })};
    right_ = {worker_bytes, largest([](const Product& p) {
                return p.operands->packed_rows(p.plan.packed_depth) * p.plan.columns;
              })};
    sums_ = {worker_bytes, largest([](const Product& p) {
                             return p.plan.row_block * p.plan.columns;
                           }) + kMostLanes};
    partials_ = {shared_bytes, largest([&](const Product& p) {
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
  template <class Measure>
  int64_t largest(const Measure& measure) const {
    int64_t result = 0;
    for (const Product& product : products_) result = std::max(result, measure(product));
    return result;
  }

  int64_t partial_size(const Operands& operands) const {
    return operands.batches * operands.rows * simd_.padded(operands.columns);
  }
  float* partial(const Share& share, int64_t split) const {
    return partials_.in(share.frame.shared_scratch) + split * partial_size(share.operands) +
           (share.batch * share.operands.rows + share.rows.first) *
               simd_.padded(share.operands.columns) +
           share.columns.first;
  }

  void run(const Frame& frame, const Operands& operands, const GemmPlan& plan) const {
    const int64_t row_tasks = ceil_div(operands.rows, plan.rows);
    const int64_t column_tasks = ceil_div(operands.columns, plan.columns);
    const int64_t tasks = operands.batches * plan.splits * row_tasks * column_tasks;
    const auto share_of = [&](int64_t task, int worker) -> Share {
      const auto take = [&](int64_t count) { return std::exchange(task, task / count) % count; };
      const Range rows = Range{0, operands.rows}.piece(take(row_tasks), plan.rows);
      const int64_t right_number = task;
      const Range columns = Range{0, operands.columns}.piece(take(column_tasks), plan.columns);
      const int64_t split = take(plan.splits);
      const Range depth = Range{0, operands.depth}.piece(split, plan.split_depth);
      return {frame, operands, plan, worker, task, rows, columns, depth, split, right_number};
    };
    for (int worker = 0; worker < plan.workers; ++worker) *held_.in(frame.scratch_of(worker)) = -1;
    parallel_for(tasks, plan.workers, [&](int64_t task, int worker) {
      compute(share_of(task, worker), share_of(std::min(task + 1, tasks - 1), worker));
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

  /// `next` is the task that this worker will most likely take after it.
  void compute(const Share& share, const Share& next) const {
    std::byte* const scratch = share.frame.scratch_of(share.worker);
    const GemmPlan& plan = share.plan;
    const int64_t width = simd_.padded(share.columns.count);
    Multiplication job{};
    job.columns = share.columns.count;

    float* target = nullptr;  // Where the task's first row goes, unless through the expression.
    job.c_pitch = width;
    if (plan.splits > 1) {
      target = partial(share, share.split);
      job.c_pitch = simd_.padded(share.operands.columns);
    } else if (float* direct = sink_.direct_target(share.frame); direct != nullptr) {
      const Rows rows = share.operands.result(share.batch, share.rows.first);
      if (rows.count >= share.rows.count && width == job.columns) {
        target = direct + rows.index + share.columns.first;
        job.c_pitch = rows.pitch;
      }
    }

    const bool resident = plan.packed_depth >= share.depth.count;
    const bool is_held =
        std::exchange(*held_.in(scratch), share.right_number) == share.right_number;
    const int64_t depth_blocks =
        std::max<int64_t>(ceil_div(share.depth.count, plan.depth_block), 1);
    for (int64_t block = 0; block * plan.row_block < share.rows.count; ++block) {
      const Range rows = share.rows.piece(block, plan.row_block);
      float* const sums =
          target != nullptr ? target + block * plan.row_block * job.c_pitch : sums_.in(scratch);
      for (int64_t slab = 0; slab < depth_blocks; ++slab) {
        const Range depth = share.depth.piece(slab, plan.depth_block);
        float* packed =
            right_.in(scratch) +
            (resident ? share.operands.packed_rows(slab * plan.depth_block) * width : 0);
        job.depth = share.operands.packed_rows(depth.count);
        job.accumulate = slab > 0;
        fetch_right(share, depth, packed, resident && (block > 0 || is_held), job);
        for (int64_t index = 0; index * kPanelRows < rows.count; ++index) {
          const Range strip = rows.piece(index, kPanelRows);
          const Panel left = fetch_left(share, strip, depth);
          job.rows = strip.count;
          job.a = left.data;
          job.a_row_stride = left.row_stride;
          job.a_depth_stride = left.depth_stride;
          job.a_places = left.places;
          job.c = sums + index * kPanelRows * job.c_pitch;
          const bool emits = target == nullptr && slab + 1 == depth_blocks;
          Ahead ahead;
          job.ahead = &ahead;
          if (const Rows place = share.operands.result(share.batch, strip.first);
              emits && place.count >= strip.count) {
            sink_.announce(
                share.frame,
                {place.index + share.columns.first, job.columns, strip.count, place.pitch}, ahead);
          }
          announce_next(share, next, is_held, {block, slab, index}, ahead);
          (share.operands.in_pairs ? simd_.multiply_pairs : simd_.multiply)(job);
          if (emits) emit(share, strip, job.c, width);
        }
      }
    }
  }

  /// For an operand that a prologue makes, which has no gaps.
  Runs elements_of_left(Range rows, Range depth) const {
    const int64_t row_stride = left_view_.strides[0], depth_stride = left_view_.strides[1];
    const int64_t first = rows.first * row_stride + depth.first * depth_stride;
    return depth_stride == 1 ? Runs{first, depth.count, rows.count, row_stride}
                             : Runs{first, rows.count, depth.count, depth_stride};
  }

  Panel fetch_left(const Share& share, Range rows, Range depth) const {
    float* const scratch = left_.in(share.frame.scratch_of(share.worker));
    Panel left{};
    if (prologue_) {
      prologue_->make(share.frame, share.worker, elements_of_left(rows, depth), scratch);
      left = left_view_.strides[1] == 1 ? Panel{scratch, depth.count, 1}
                                        : Panel{scratch, 1, rows.count};
    } else {
      left = share.operands.left(share.frame, share.batch, rows, depth, scratch);
    }
    if (left.in_pairs || !share.operands.in_pairs) return left;
    return pair_left(left, rows.count, depth.count, scratch);
  }

  void announce_left(const Share& share, Range rows, Range depth, Ahead& ahead) const {
    prologue_ ? prologue_->announce(share.frame, elements_of_left(rows, depth), ahead)
              : share.operands.announce_left(share.frame, share.batch, rows, depth, ahead);
  }

  /// The task's columns of the right operand at `depth`, as far as they are evenly spaced.
  static Matrix right_of(const Share& share, Range depth) {
    Matrix matrix = share.operands.right(share.frame, share.batch, depth.first);
    matrix.data = advance(matrix.data, share.columns.first * matrix.block.column_stride,
                          size_of(matrix.dtype));
    matrix.block.rows = std::min(matrix.block.rows, depth.count);
    matrix.block.columns = share.columns.count;
    return matrix;
  }

  struct Place {
    int64_t block, slab, strip;
  };

  /// The next strip of the left operand, and one strip's share of the next block to pack.
  void announce_next(const Share& share, const Share& next_task, bool is_held, Place at,
                     Ahead& ahead) const {
    const GemmPlan& plan = share.plan;
    const Range rows = share.rows.piece(at.block, plan.row_block);
    const int64_t strips = ceil_div(rows.count, kPanelRows);
    const bool is_last_slab = (at.slab + 1) * plan.depth_block >= share.depth.count;
    const bool is_last = is_last_slab && rows.end() == share.rows.end();
    const Share& next = is_last ? next_task : share;
    const int64_t next_block = is_last ? 0 : at.block + (is_last_slab ? 1 : 0);
    const Range next_depth = next.depth.piece(is_last_slab ? 0 : at.slab + 1, plan.depth_block);
    if (at.strip + 1 < strips) {
      announce_left(share, rows.piece(at.strip + 1, kPanelRows),
                    share.depth.piece(at.slab, plan.depth_block), ahead);
    } else {
      announce_left(next, next.rows.piece(next_block, plan.row_block).piece(0, kPanelRows),
                    next_depth, ahead);
    }
    const bool packs =
        plan.packed_depth < share.depth.count ||
        (is_last ? next.right_number != share.right_number : next_block == 0 && !is_held);
    const Range part = next_depth.piece(at.strip, ceil_div(next_depth.count, strips));
    if (packs && part.count > 0) right_of(next, part).announce(ahead);
  }

  /// Not if the rows are packed already, or are used only a few times and share few cache sets.
  bool pays_to_pack(const Block& block, int64_t uses) const {
    const int64_t stride = block.row_stride;
    if (block.column_stride != 1 || block.columns % simd_.lanes != 0 || stride <= 0) return true;
    const bool spreads = stride <= 256 || (stride < 1024 && stride % 256 != 0);
    return stride > simd_.panel_columns && uses > (spreads ? 96 : 6);
  }

  void fetch_right(const Share& share, Range depth, float* packed, bool is_packed,
                   Multiplication& job) const {
    job.b = packed;
    job.b_pitch = 0;
    for (int64_t done = 0; done < depth.count;) {
      const Matrix matrix = right_of(share, {depth.first + done, depth.count - done});
      const Block& block = matrix.block;
      if (matrix.dtype == DType::Float32 && share.operands.right_rounding == DType::Undefined &&
          block.rows == depth.count && !pays_to_pack(block, share.operands.rows)) {
        job.b = static_cast<const float*>(matrix.data);
        job.b_pitch = block.row_stride;
        return;
      }
      if (is_packed) return;
      pack_right(simd_, matrix, done, depth.count, packed, share.operands.in_pairs);
      done += block.rows;
    }
    if (share.operands.in_pairs) return;
    simd_.round_run(packed, depth.count * simd_.padded(share.columns.count),
                    share.operands.right_rounding);
  }

  /// `panel` lies in `scratch`, without gaps.
  Panel pair_left(const Panel& panel, int64_t rows, int64_t depth, float* scratch) const {
    if (panel.row_stride == 1) {
      simd_.load_pairs(DType::Float32, scratch, {depth, rows, rows, 1}, scratch, rows);
      return {scratch, 1, rows, true};
    }
    const int64_t pairs = ceil_div(depth, 2);
    for (int64_t row = 0; row < rows; ++row) {
      simd_.store_run(scratch + row * depth, depth, DType::BFloat16, scratch + row * pairs);
      std::memset(advance(scratch + row * pairs, depth, 2), 0, depth % 2 * 2);
    }
    return {scratch, pairs, 1, true};
  }

  void emit(const Share& share, Range rows, float* sums, int64_t pitch) const {
    const int64_t columns = share.columns.count;
    for (int64_t row = rows.first; row < rows.end();) {
      const int64_t part = row / share.plan.part_rows;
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
  Scratch<float> left_, right_, sums_, partials_;
  Scratch<int64_t> held_{worker_bytes, 1};  // Which share of the right operand is in `right_`.
};

}  // namespace

void Matrix::announce(Ahead& ahead) const {
  const auto size = static_cast<int64_t>(size_of(dtype));
  if (block.column_stride == 1) {
    ahead.add(data, block.columns * size, block.rows, block.row_stride * size);
  } else if (block.row_stride == 1) {
    ahead.add(data, block.rows * size, block.columns, block.column_stride * size);
  }
}

bool multiplies_pairs(const Setting& setting) {
  return setting.simd.multiply_pairs != nullptr &&
         std::ranges::all_of(setting.step.inputs, [](const ir::View& view) {
           return view.seen_as() == DType::BFloat16 || is_float8(view.dtype);
         });
}

void pack_right(const Simd& simd, const Matrix& matrix, int64_t first, int64_t depth, float* packed,
                bool in_pairs) {
  const Block& block = matrix.block;
  const int64_t together = in_pairs ? 2 : 1;
  const size_t size = size_of(matrix.dtype);
  // The source is read in its own order, which the prefetcher can follow.
  const int64_t rows_at_once = block.column_stride == 1 ? 8 : block.rows;
  for (int64_t row = 0; row < block.rows; row += rows_at_once) {
    const int64_t rows = std::min(block.rows - row, rows_at_once);
    for (int64_t column = 0; column < block.columns; column += simd.panel_columns) {
      const int64_t columns = std::min(block.columns - column, simd.panel_columns);
      const int64_t width = round_up(columns, simd.lanes);
      float* panel = packed + column * ceil_div(depth, together) + (first + row) / together * width;
      if (width != columns) std::fill_n(panel, ceil_div(rows, together) * width, 0.0F);
      (in_pairs ? simd.load_pairs : simd.load_block)(
          matrix.dtype,
          advance(matrix.data, row * block.row_stride + column * block.column_stride, size),
          {rows, columns, block.row_stride, block.column_stride}, panel, width);
    }
  }
}

std::unique_ptr<Kernel> gemm_kernel(const Setting& setting,
                                    std::vector<std::unique_ptr<Operands>> products) {
  return std::make_unique<Gemm>(setting, std::move(products));
}

}  // namespace onnxgrad::cpu
