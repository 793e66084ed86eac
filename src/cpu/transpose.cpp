// Cache-blocked transpose: a copy whose source is contiguous along one axis, and whose target along
// another. It goes in 2-D blocks that use whole cache lines of both. The target is seen as
// [batch, rows, planes, columns], where `rows` is the axis along which the source is contiguous.
#include "core/convert.hpp"
#include "core/thread_pool.hpp"
#include "cpu/expression/lanes.hpp"
#include "cpu/gemm/microkernel.hpp"
#include "cpu/view_walk.hpp"

namespace onnxgrad::cpu {
namespace {

constexpr int64_t kTaskSize = 8192, kWidest = 256, kLargestCached = l2_floats(1, 2);

class Transpose : public Kernel {
 public:
  explicit Transpose(const KernelSpec& spec)
      : simd_(spec.simd),
        source_(spec.launch.expression.loads[0]),
        target_(spec.launch.expression.stores[0].view),
        axis_(std::ranges::find(source_.strides, 1) - source_.strides.begin()),
        rows_(source_.shape[axis_]),
        columns_(source_.shape.back()),
        planes_(element_count(std::span(source_.shape).subspan(axis_ + 1)) / columns_),
        width_(std::min(columns_, kWidest)),
        height_(std::min(rows_, round_up(ceil_div(kTaskSize, width_ * planes_), 32))),
        depth_(ceil_div(kTaskSize, width_ * height_)),
        workers_(workers_for(static_cast<double>(source_.size()) / 2, spec.workers)),
        floats_(worker_bytes, target_.dtype == DType::Float32 ? 0 : width_ * height_) {}

  void run(const Frame& frame) override {
    const int64_t across = ceil_div(columns_, width_), down = ceil_div(rows_, height_);
    // One index for each (batch, plane), which is one matrix to transpose.
    const Range all{0, source_.size() / (rows_ * columns_)};
    const int64_t deep = ceil_div(all.count, depth_);
    parallel_for(deep * down * across, workers_, [&](int64_t task, int worker) {
      const auto take = [&](int64_t count) { return std::exchange(task, task / count) % count; };
      const Range columns = Range{0, columns_}.piece(take(across), width_);
      const Range rows = Range{0, rows_}.piece(take(down), height_);
      const Range planes = all.piece(task, depth_);
      for (int64_t index = planes.first; index < planes.end(); ++index) {
        const auto [batch, plane] = divide(index, planes_);
        copy(frame, worker,
             ((batch * rows_ + rows.first) * planes_ + plane) * columns_ + columns.first,
             {rows.count, columns.count, 1, source_.strides.back()});
      }
    });
  }

 private:
  /// Copies one block, which starts at element `index` of the target.
  void copy(const Frame& frame, int worker, int64_t index, const Block& block) const {
    const int64_t pitch = planes_ * columns_;
    const void* source = advance(frame.at(source_), offset_of(source_, index, source_.shape.size()),
                                 size_of(source_.dtype));
    void* const target = advance(frame.at(target_), index, size_of(target_.dtype));
    if (source_.size() > kLargestCached) {
      // Prefetch the whole block first: stores that miss the cache wait for one another, while
      // prefetches overlap.
      Prefetcher prefetcher;
      Matrix{source_.dtype, source, block}.prefetch(prefetcher);
      Matrix{target_.dtype, target, {block.rows, block.columns, pitch, 1}}.prefetch(
          prefetcher, Prefetcher::Write);
      prefetcher.spread_over(1);
      prefetcher.advance(1);
    }
    if (target_.dtype == DType::Float32)
      return simd_.load_block(source_.dtype, source, block, static_cast<float*>(target), pitch);
    float* const floats = floats_.in(frame.scratch_of(worker));
    simd_.load_block(source_.dtype, source, block, floats, block.columns);
    store_lanes(simd_, floats, {block.rows, block.columns, pitch, 1}, target_.dtype, target);
  }

  const Simd& simd_;
  const ir::View &source_, &target_;
  size_t axis_;  // The axis of the rows. The planes are all axes between it and the last.
  int64_t rows_, columns_, planes_;
  int64_t width_, height_, depth_;  // Columns, rows and matrices per task.
  int workers_;
  Scratch<float> floats_;
};

}  // namespace

std::unique_ptr<Kernel> transpose_kernel(const KernelSpec& spec) {
  return std::make_unique<Transpose>(spec);
}

}  // namespace onnxgrad::cpu
