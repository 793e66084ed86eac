// The small-M GEMM's driver. Tasks divide the columns of B, and with split-K its rows too.
#include "cpu/gemm/small_m.hpp"

#include "cpu/gemm/split_k.hpp"

namespace onnxgrad::cpu {
namespace {

// The largest KC, and the most columns in a task.
constexpr int64_t kDeepest = 1536, kWidest = 2048;

bool has_gapless_rows(const ir::View& view) { return view.strides.back() == 1; }

/// If B is row-major with short rows, dividing its columns would leave each task short pieces,
/// which stream slowly from memory. Then tasks divide K instead.
int64_t k_splits_of(const ir::Launch& launch, const GemmOperands& x) {
  if (x.batches > 1 || x.n > kWidest || !has_gapless_rows(launch.inputs[1])) return 1;
  return power_of_two_below(std::min({x.k * x.n >> 16, x.k / 64, int64_t{16}}));
}

class SmallMGemm : public Kernel {
 public:
  SmallMGemm(const KernelSpec& spec, std::unique_ptr<GemmOperands> operands)
      : simd_(spec.simd), operands_(std::move(operands)), epilogue_(spec, *this, 1) {
    const GemmOperands& x = *operands_;
    const double vectors = static_cast<double>(x.batches * x.n) * static_cast<double>(x.k) /
                           static_cast<double>(simd_.lanes);
    workers_ = workers_for(vectors * static_cast<double>(x.m + 3) / 2, spec.workers);
    k_splits_ = k_splits_of(spec.launch, x);
    const int64_t sharers = ceil_div(workers_, x.batches * k_splits_);
    const int64_t pieces = round_up(ceil_div(x.n, kWidest), sharers);
    width_ = round_up(ceil_div(x.n, pieces), kMostLanes);
    // An odd number of cache lines, so that rows do not crowd into few sets.
    pitch_ = (k_splits_ > 1 ? round_up(x.n, kMostLanes) : width_) | kMostLanes;
    packed_a_ = {worker_bytes, x.m * std::min(x.k, kDeepest)};
    if (k_splits_ > 1) {
      split_k_ = {shared_bytes, k_splits_, x.m * pitch_};
    } else {
      sums_ = {worker_bytes, x.m * pitch_ + kMostLanes};
    }
  }

  void run(const Frame& frame) override {
    const GemmOperands& x = *operands_;
    const Range all_columns{0, x.n}, all_depth{0, x.k};
    const int64_t pieces = ceil_div(x.n, width_);
    epilogue_.begin(frame);
    if (k_splits_ == 1) {
      parallel_for(x.batches * pieces, workers_, [&](int64_t task, int worker) {
        const Range columns = all_columns.piece(task % pieces, width_);
        float* const sums = sums_.in(frame.scratch_of(worker));
        multiply(frame, worker, task / pieces, all_depth, columns, sums);
        emit(frame, worker, task / pieces, columns, sums);
      });
    } else {
      parallel_for(k_splits_ * pieces, workers_, [&](int64_t task, int worker) {
        const Range columns = all_columns.piece(task % pieces, width_);
        multiply(frame, worker, 0, all_depth.piece(task / pieces, ceil_div(x.k, k_splits_)),
                 columns, split_k_.partial(frame, task / pieces) + columns.first);
      });
      split_k_.reduce(
          frame, simd_, 1, 1,
          [&](int64_t /*tile*/) {
            return Runs{0, x.n, x.m, pitch_};
          },
          [&](int64_t /*tile*/, int worker, float* totals) {
            emit(frame, worker, 0, all_columns, totals);
          });
    }
    epilogue_.finish(frame);
  }

 private:
  /// Computes sums[M, columns] = A[M, depth] * B[depth, columns].
  void multiply(const Frame& frame, int worker, int64_t batch, Range depth, Range columns,
                float* sums) const {
    const GemmOperands& x = *operands_;
    float* const left = packed_a_.in(frame.scratch_of(worker));
    for (int64_t row = 0; row < x.m; ++row)
      std::fill_n(sums + row * pitch_, round_up(columns.count, kMostLanes), 0.0F);
    for (int64_t index = 0; index * kDeepest < depth.count; ++index) {
      const Range kc_block = depth.piece(index, kDeepest);
      x.microkernel.load(x.a_panel(frame, batch, {0, x.m}, kc_block, nullptr).matrix, left);
      const Matrix b = x.b_rows(frame, batch, 0).part(kc_block, columns);
      const bool is_transposed = b.block.column_stride != 1;
      simd_.small_m_gemm({x.m, columns.count, kc_block.count, left, b.dtype, b.rounding, b.data,
                          is_transposed ? b.block.column_stride : b.block.row_stride, is_transposed,
                          sums, pitch_});
    }
  }

  void emit(const Frame& frame, int worker, int64_t batch, Range columns, float* sums) const {
    emit_block(epilogue_, frame, worker,
               {*operands_, batch, {0, operands_->m}, columns, {sums, pitch_}}, in_part(0));
  }

  const Simd& simd_;
  std::unique_ptr<GemmOperands> operands_;
  ExpressionRunner epilogue_;
  int workers_;
  int64_t k_splits_, width_, pitch_;  // `width_` is a task's columns, and `pitch_` C's row stride.
  SplitK split_k_;
  Scratch<float> packed_a_, sums_;
};

}  // namespace

std::unique_ptr<Kernel> small_m_kernel(const KernelSpec& spec,
                                       std::unique_ptr<GemmOperands> operands) {
  return std::make_unique<SmallMGemm>(spec, std::move(operands));
}

}  // namespace onnxgrad::cpu
