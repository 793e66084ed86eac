// With few rows, packing the right operand would take longer than multiplying by it.
#include "cpu/thin_product.hpp"

#include "core/thread_pool.hpp"
#include "cpu/interpreter.hpp"

namespace onnxgrad::cpu {
namespace {

constexpr int64_t kDeepest = 1536, kWidest = 2048, kMostCached = 1 << 18;

bool has_gapless_rows(const ir::View& view) { return view.strides.back() == 1; }

/// Pieces of short rows would arrive slowly from memory, so then tasks share out the depth.
int64_t splits_of(const ir::Step& step, const Operands& x) {
  if (x.batches > 1 || x.columns > kWidest || !has_gapless_rows(step.inputs[1])) return 1;
  return power_of_two_below(std::min({x.depth * x.columns >> 16, x.depth / 64, int64_t{16}}));
}

class Thin : public Kernel {
 public:
  Thin(const Setting& setting, std::unique_ptr<Operands> operands)
      : simd_(setting.simd), operands_(std::move(operands)), sink_(setting, *this, 1) {
    const Operands& x = *operands_;
    const double vectors = static_cast<double>(x.batches * x.columns) *
                           static_cast<double>(x.depth) / static_cast<double>(simd_.lanes);
    workers_ = workers_for(vectors * static_cast<double>(x.rows + 3) / 2, setting.workers);
    splits_ = splits_of(setting.step, x);
    const int64_t sharers = ceil_div(workers_, x.batches * splits_);
    const int64_t pieces = round_up(ceil_div(x.columns, kWidest), sharers);
    width_ = round_up(ceil_div(x.columns, pieces), kMostLanes);
    // An odd number of cache lines, so that rows do not crowd into few sets.
    pitch_ = (splits_ > 1 ? round_up(x.columns, kMostLanes) : width_) | kMostLanes;
    left_ = {worker_bytes, x.rows * std::min(x.depth, kDeepest)};
    sums_ = {splits_ > 1 ? shared_bytes : worker_bytes, splits_ * x.rows * pitch_ + kMostLanes};
  }

  void run(const Frame& frame) override {
    const Operands& x = *operands_;
    const Range all_columns{0, x.columns}, all_depth{0, x.depth};
    const int64_t pieces = ceil_div(x.columns, width_), size = x.rows * pitch_;
    sink_.begin(frame);
    if (splits_ == 1) {
      parallel_for(x.batches * pieces, workers_, [&](int64_t task, int worker) {
        const Range columns = all_columns.piece(task % pieces, width_);
        float* const sums = sums_.in(frame.scratch_of(worker));
        multiply(frame, worker, task / pieces, all_depth, columns, sums);
        emit(frame, worker, task / pieces, columns, sums);
      });
    } else {
      float* const sums = sums_.in(frame.shared_scratch);
      parallel_for(splits_ * pieces, workers_, [&](int64_t task, int worker) {
        const Range columns = all_columns.piece(task % pieces, width_);
        multiply(frame, worker, 0, all_depth.piece(task / pieces, ceil_div(x.depth, splits_)),
                 columns, sums + task / pieces * size + columns.first);
      });
      // As a task, so that denormals are flushed.
      parallel_for(1, 1, [&](int64_t /*task*/, int worker) {
        for (int64_t row = 0; row < x.rows; ++row) {
          float* const totals = sums + row * pitch_;
          for (int64_t split = 1; split < splits_; ++split)
            simd_.sum_floats(totals, totals + split * size, {1, x.columns, 0, 1});
        }
        emit(frame, worker, 0, all_columns, sums);
      });
    }
    sink_.finish(frame);
  }

 private:
  void multiply(const Frame& frame, int worker, int64_t batch, Range depth, Range columns,
                float* sums) const {
    const Operands& x = *operands_;
    float* const left = left_.in(frame.scratch_of(worker));
    for (int64_t row = 0; row < x.rows; ++row)
      std::fill_n(sums + row * pitch_, round_up(columns.count, kMostLanes), 0.0F);
    for (int64_t index = 0; index * kDeepest < depth.count; ++index) {
      const Range slab = depth.piece(index, kDeepest);
      x.multiplier.load(x.left(frame, batch, {0, x.rows}, slab, nullptr).matrix, left);
      const Matrix b = x.right(frame, batch, 0).part(slab, columns);
      const bool is_transposed = b.block.column_stride != 1;
      simd_.add_thin_product({x.rows, columns.count, slab.count, left, b.dtype, b.rounding, b.data,
                              is_transposed ? b.block.column_stride : b.block.row_stride,
                              is_transposed, sums, pitch_});
    }
  }

  void emit(const Frame& frame, int worker, int64_t batch, Range columns, float* sums) const {
    const Rows rows = operands_->result(batch, 0);
    sink_.take(frame, worker, 0,
               {rows.index + columns.first, columns.count, operands_->rows, rows.pitch}, sums,
               pitch_);
  }

  const Simd& simd_;
  std::unique_ptr<Operands> operands_;
  Interpreter sink_;
  int workers_;
  int64_t splits_, width_, pitch_;
  Scratch<float> left_, sums_;
};

}  // namespace

bool is_thin(const ir::Step& step, const Operands& operands) {
  const ir::View& right = step.inputs[1];
  const Multiplier& multiplier = operands.multiplier;
  const int64_t most_rows = multiplier.form() == Multiplier::Pairs ? 4
                            : multiplier.has_tiles()               ? 8
                                                                   : 16;
  const bool is_readable = right.dtype == DType::Float32 ||
                           (!is_float8(right.dtype) && right.rounding == DType::Undefined);
  if (step.prologue.size > 0 || !is_readable || operands.rows > most_rows) return false;
  const int64_t row_stride = right.strides[right.strides.size() - 2];
  // Each result ends in a sum over a vector's lanes.
  if (!has_gapless_rows(right)) return row_stride == 1 && 32 * operands.rows <= operands.depth;
  // The blocked product keeps its sums in registers, but reads memory in a worse order.
  const Block block{operands.depth, operands.columns, row_stride, 1};
  const bool is_blocked = operands.rows > (block.rows * block.columns <= kMostCached ? 2 : 8) &&
                          operands.reads_in_place({right.dtype, nullptr, block, right.rounding});
  return operands.columns >= 64 && !is_blocked;
}

std::unique_ptr<Kernel> thin_kernel(const Setting& setting, std::unique_ptr<Operands> operands) {
  return std::make_unique<Thin>(setting, std::move(operands));
}

}  // namespace onnxgrad::cpu
