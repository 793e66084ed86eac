// Attention in both directions, some queries at a time. Their scores never leave the cache, and the
// backward pass computes them again.
#include "graph/attention.hpp"

#include <numeric>

#include "core/convert.hpp"
#include "cpu/gemm.hpp"
#include "cpu/lanes.hpp"
#include "cpu/thread_pool.hpp"
#include "cpu/view_walk.hpp"

namespace onnxgrad::cpu {
namespace {

using ir::View;

class Attention : public Kernel {
 public:
  explicit Attention(const Setting& setting)
      : simd_(setting.simd),
        step_(setting.step),
        scoring_(std::get<ir::Scoring>(step_.attributes)),
        forward_(step_.op == ir::Op::Attention),
        axis_(step_.inputs[ir::Query].shape.size() - 2),
        queries_(step_.inputs[ir::Query].shape[axis_]),
        keys_(step_.inputs[ir::Key].shape[axis_]),
        width_(step_.inputs[ir::Query].shape.back()),
        value_width_(step_.inputs[ir::Contents].shape.back()),
        heads_(step_.inputs[ir::Query].size() / (queries_ * width_)),
        rows_(round_up(ceil_div(queries_, ceil_div(queries_, 72)), 6)),
        // The gradients of a head's keys and values are sums over its queries, kept on one thread.
        task_rows_(forward_ ? 8 * rows_ : queries_),
        pitch_(simd_.padded(keys_) + kMostLanes),
        workers_(workers_for(static_cast<double>(heads_ * queries_ * keys_), setting.workers)) {
    const int64_t widest = simd_.padded(std::max(width_, value_width_));
    keys_across_ = {worker_bytes, simd_.padded(keys_) * width_};
    values_ = {worker_bytes, simd_.padded(keys_) * simd_.padded(value_width_)};
    query_rows_ = {worker_bytes, rows_ * simd_.padded(width_)};
    shares_ = {worker_bytes, rows_ * pitch_};
    result_ = {worker_bytes, rows_ * widest};
    visible_ = {worker_bytes, keys_};
    bias_ = {worker_bytes, keys_};
    drawn_ = {worker_bytes, simd_.padded(keys_)};
    counters_ = {worker_bytes, keys_};
    if (forward_) return;
    keys_down_ = {worker_bytes, keys_ * simd_.padded(width_)};
    arriving_ = {worker_bytes, rows_ * simd_.padded(value_width_)};
    slopes_ = {worker_bytes, rows_ * pitch_};
    key_sums_ = {worker_bytes, keys_ * simd_.padded(width_)};
    value_sums_ = {worker_bytes, keys_ * simd_.padded(value_width_)};
  }

  void run(const Frame& frame) override {
    const int64_t pieces = ceil_div(queries_, task_rows_);
    parallel_for(heads_ * pieces, workers_, [&](int64_t index, int worker) {
      const Task task{frame, frame.scratch_of(worker), index / pieces};
      const Range queries = Range{0, queries_}.piece(index % pieces, task_rows_);
      pack(task, ir::Key, true, keys_across_);
      pack(task, ir::Contents, !forward_, values_);
      if (!forward_) pack(task, ir::Key, false, keys_down_);
      for (int64_t block = 0; block * rows_ < queries.count; ++block) {
        const Range rows = queries.piece(block, rows_);
        forward_ ? run_forward(task, rows) : run_backward(task, rows);
      }
      if (forward_) return;
      write(task, step_.outputs[ir::Key], {0, keys_}, key_sums_);
      write(task, step_.outputs[ir::Contents], {0, keys_}, value_sums_);
    });
  }

 private:
  struct Task {
    const Frame& frame;
    std::byte* scratch;
    int64_t head;
  };

  void* row_of(const Task& task, const View& view, int64_t row) const {
    return advance(task.frame.at(view),
                   offset_of(view, task.head, axis_) + row * view.strides[axis_],
                   size_of(view.dtype));
  }

  void pack(const Task& task, int operand, bool transposed, const Scratch<float>& target) const {
    const View& view = step_.inputs[operand];
    Block block{keys_, view.shape.back(), view.strides[axis_], view.strides.back()};
    if (transposed) block = {block.columns, block.rows, block.column_stride, block.row_stride};
    pack_right(simd_, {view.dtype, row_of(task, view, 0), block}, 0, block.rows,
               target.in(task.scratch));
  }

  const float* read(const Task& task, int operand, Range rows, const Scratch<float>& target) const {
    const View& view = step_.inputs[operand];
    const int64_t columns = view.shape.back();
    float* const values = target.in(task.scratch);
    if (columns != simd_.padded(columns))
      std::fill_n(values, rows.count * simd_.padded(columns), 0.0F);
    simd_.load_block(view.dtype, row_of(task, view, rows.first),
                     {rows.count, columns, view.strides[axis_], view.strides.back()}, values,
                     simd_.padded(columns));
    return values;
  }

  void write(const Task& task, const View& view, Range rows, const Scratch<float>& source) const {
    const int64_t columns = view.shape.back();
    const int64_t together = columns == simd_.padded(columns) ? rows.count : 1;
    for (int64_t i = 0; i < rows.count; i += together) {
      store_lanes(simd_, source.in(task.scratch) + i * simd_.padded(columns),
                  {together, columns, view.strides[axis_], 1}, view.dtype,
                  row_of(task, view, rows.first + i));
    }
  }

  /// One row of a mask. Null if all of it is `neutral`, as that of an absent one is.
  const float* mask_row(const Task& task, int operand, int64_t row, float neutral,
                        const Scratch<float>& target) const {
    const View& view = step_.inputs[operand];
    const int64_t stride = view.strides.back();
    const void* start = row_of(task, view, row);
    if (view.dtype == DType::Float32 && stride == 1) return static_cast<const float*>(start);
    float* const values = target.in(task.scratch);
    simd_.load_block(view.dtype, start, {1, 1, 0, 1}, values, 0);
    if (stride == 0 && values[0] == neutral) return nullptr;
    simd_.load_block(view.dtype, start, {1, keys_, 0, stride}, values, 0);
    return values;
  }

  ScoreRow score_row(const Task& task, int64_t row) const {
    ScoreRow job{keys_,
                 static_cast<float>(scoring_.scale),
                 static_cast<float>(scoring_.fill),
                 scoring_.zero_if_undefined,
                 mask_row(task, ir::Visible, row, 1, visible_),
                 mask_row(task, ir::Bias, row, 0, bias_),
                 nullptr,
                 *task.frame.at<float>(step_.inputs[ir::Ratio])};
    if (job.ratio == 0) return job;
    int64_t* const counters = counters_.in(task.scratch);
    std::iota(counters, counters + keys_, (task.head * queries_ + row) * keys_);
    const std::array operands{Argument{task.frame.at(step_.inputs[ir::RandomKey]), 0},
                              Argument{counters, kEvery}};
    simd_.random(drawn_.in(task.scratch), operands.data(), keys_);
    job.drawn = drawn_.in(task.scratch);
    return job;
  }

  /// Of its operands, the rows that correspond to `rows`.
  void announce_next_head(const Task& task, Range rows, Ahead& ahead) const {
    const Task next{task.frame, task.scratch, task.head + 1};
    for (const size_t operand : {ir::Key, ir::Contents, ir::Query, ir::Arriving}) {
      if (operand >= step_.inputs.size() || next.head == heads_ || queries_ > task_rows_) break;
      const View& view = step_.inputs[operand];
      const int64_t length = view.shape[axis_], first = rows.first * length / queries_;
      Matrix{view.dtype,
             row_of(next, view, first),
             {rows.end() * length / queries_ - first, view.shape.back(), view.strides[axis_],
              view.strides.back()}}
          .announce(ahead);
    }
  }

  /// Returns the queries.
  const float* score(const Task& task, Range rows) const {
    const float* queries = read(task, ir::Query, rows, query_rows_);
    Ahead ahead;
    announce_next_head(task, rows, ahead);
    simd_.multiply({rows.count, keys_, width_, queries, simd_.padded(width_), 1,
                    keys_across_.in(task.scratch), 0, shares_.in(task.scratch), pitch_, false,
                    &ahead});
    return queries;
  }

  void run_forward(const Task& task, Range rows) const {
    float* const shares = shares_.in(task.scratch);
    score(task, rows);
    for (int64_t i = 0; i < rows.count; ++i)
      simd_.attend(score_row(task, rows.first + i), shares + i * pitch_, nullptr);
    simd_.multiply({rows.count, value_width_, keys_, shares, pitch_, 1, values_.in(task.scratch), 0,
                    result_.in(task.scratch), simd_.padded(value_width_), false});
    write(task, step_.outputs[0], rows, result_);
  }

  void run_backward(const Task& task, Range rows) const {
    float* const shares = shares_.in(task.scratch);
    float* const slopes = slopes_.in(task.scratch);
    const int64_t width = simd_.padded(width_), value_width = simd_.padded(value_width_);
    const float* queries = score(task, rows);
    const float* arriving = read(task, ir::Arriving, rows, arriving_);
    simd_.multiply({rows.count, keys_, value_width_, arriving, value_width, 1,
                    values_.in(task.scratch), 0, slopes, pitch_, false});
    for (int64_t i = 0; i < rows.count; ++i)
      simd_.attend(score_row(task, rows.first + i), shares + i * pitch_, slopes + i * pitch_);
    simd_.multiply({rows.count, width_, keys_, slopes, pitch_, 1, keys_down_.in(task.scratch), 0,
                    result_.in(task.scratch), width, false});
    write(task, step_.outputs[ir::Query], rows, result_);
    simd_.multiply({keys_, width_, rows.count, slopes, 1, pitch_, queries, width,
                    key_sums_.in(task.scratch), width, rows.first > 0});
    simd_.multiply({keys_, value_width_, rows.count, shares, 1, pitch_, arriving, value_width,
                    value_sums_.in(task.scratch), value_width, rows.first > 0});
  }

  const Simd& simd_;
  const ir::Step& step_;
  ir::Scoring scoring_;
  bool forward_;
  size_t axis_;  // Of the positions.
  int64_t queries_, keys_, width_, value_width_, heads_, rows_, task_rows_, pitch_;
  int workers_;
  Scratch<float> keys_across_, keys_down_, values_;  // Packed.
  Scratch<float> query_rows_, arriving_, shares_, slopes_, result_, key_sums_, value_sums_;
  Scratch<float> visible_, bias_, drawn_;
  Scratch<int64_t> counters_;
};

}  // namespace

std::unique_ptr<Kernel> attention_kernel(const Setting& setting) {
  return std::make_unique<Attention>(setting);
}

}  // namespace onnxgrad::cpu
