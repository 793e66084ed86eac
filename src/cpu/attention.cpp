// Attention in both directions, some queries at a time. Their scores never leave the cache, and the
// backward pass computes them again. The last keys are left out where masks hide them from all of
// those queries.
#include "graph/attention.hpp"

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
        rows_(round_up(ceil_div(queries_, ceil_div(queries_, 64)), 2)),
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
      Task task{frame, frame.scratch_of(worker), index / pieces};
      task.visible.first = row_of(task, step_.inputs[ir::Visible], 0);
      task.bias.first = row_of(task, step_.inputs[ir::Bias], 0);
      const Range queries = Range{0, queries_}.piece(index % pieces, task_rows_);
      pack_across(task, ir::Key, keys_across_);
      if (!forward_) pack_across(task, ir::Contents, values_);
      read(task, forward_ ? ir::Contents : ir::Key, {0, keys_}, forward_ ? values_ : keys_down_);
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
  struct MaskRow {
    const void* first = nullptr;
    const void* source = nullptr;  // Of the row that was read last.
    const float* values = nullptr;
  };

  struct Task {
    const Frame& frame;
    std::byte* scratch;
    int64_t head;
    MaskRow visible{}, bias{};
  };

  void* row_of(const Task& task, const View& view, int64_t row) const {
    return advance(task.frame.at(view),
                   offset_of(view, task.head, axis_) + row * view.strides[axis_],
                   size_of(view.dtype));
  }

  void pack_across(const Task& task, int operand, const Scratch<float>& target) const {
    const View& view = step_.inputs[operand];
    const Block block{view.shape.back(), keys_, view.strides.back(), view.strides[axis_]};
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
  const float* mask_row(Task& task, int operand, int64_t row) const {
    const View& view = step_.inputs[operand];
    const bool is_bias = operand == ir::Bias;
    MaskRow& last = is_bias ? task.bias : task.visible;
    const void* start = advance(last.first, row * view.strides[axis_], size_of(view.dtype));
    if (std::exchange(last.source, start) == start) return last.values;
    const int64_t stride = view.strides.back();
    if (view.dtype == DType::Float32 && stride == 1)
      return last.values = static_cast<const float*>(start);
    float* const values = (is_bias ? bias_ : visible_).in(task.scratch);
    simd_.load_block(view.dtype, start, {1, stride == 0 ? 1 : keys_, 0, stride}, values, 0);
    if (stride == 0 && values[0] == (is_bias ? 0.0F : 1.0F)) return last.values = nullptr;
    if (stride == 0) std::fill_n(values + 1, keys_ - 1, values[0]);
    return last.values = values;
  }

  ScoreRow masks_of(Task& task, int64_t row, int64_t keys) const {
    return {keys,
            static_cast<float>(scoring_.scale),
            static_cast<float>(scoring_.fill),
            scoring_.zero_if_undefined,
            mask_row(task, ir::Visible, row),
            mask_row(task, ir::Bias, row),
            nullptr,
            *task.frame.at<float>(step_.inputs[ir::Ratio])};
  }

  /// How many keys `rows` need, in whole panels.
  int64_t reach_of(Task& task, Range rows) const {
    int64_t keys = 0;
    for (int64_t row = rows.end(); row-- > rows.first && keys < keys_;) {
      keys = std::max(keys, round_up(simd_.reach(masks_of(task, row, keys_)), simd_.panel_columns));
    }
    return std::min(keys, keys_);
  }

  ScoreRow score_row(Task& task, int64_t row, int64_t keys) const {
    ScoreRow job = masks_of(task, row, keys);
    if (job.ratio == 0) return job;
    simd_.draw(*task.frame.at<uint64_t>(step_.inputs[ir::RandomKey]),
               (task.head * queries_ + row) * keys_, {1, keys, 0, 1}, drawn_.in(task.scratch));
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
  const float* score(const Task& task, Range rows, int64_t keys) const {
    const float* queries = read(task, ir::Query, rows, query_rows_);
    Ahead ahead;
    announce_next_head(task, rows, ahead);
    simd_.multiply({rows.count, keys, width_, queries, simd_.padded(width_), 1,
                    keys_across_.in(task.scratch), 0, shares_.in(task.scratch), pitch_, false,
                    &ahead});
    return queries;
  }

  void run_forward(Task& task, Range rows) const {
    float* const shares = shares_.in(task.scratch);
    const int64_t keys = reach_of(task, rows), value_width = simd_.padded(value_width_);
    score(task, rows, keys);
    for (int64_t i = 0; i < rows.count; ++i)
      simd_.attend(score_row(task, rows.first + i, keys), shares + i * pitch_, nullptr);
    simd_.multiply({rows.count, value_width_, keys, shares, pitch_, 1, values_.in(task.scratch),
                    value_width, result_.in(task.scratch), value_width, false});
    write(task, step_.outputs[0], rows, result_);
  }

  void run_backward(Task& task, Range rows) const {
    float* const shares = shares_.in(task.scratch);
    float* const slopes = slopes_.in(task.scratch);
    const int64_t width = simd_.padded(width_), value_width = simd_.padded(value_width_);
    const int64_t keys = reach_of(task, rows);
    const float* queries = score(task, rows, keys);
    const float* arriving = read(task, ir::Arriving, rows, arriving_);
    simd_.multiply({rows.count, keys, value_width_, arriving, value_width, 1,
                    values_.in(task.scratch), 0, slopes, pitch_, false});
    for (int64_t i = 0; i < rows.count; ++i)
      simd_.attend(score_row(task, rows.first + i, keys), shares + i * pitch_, slopes + i * pitch_);
    simd_.multiply({rows.count, width_, keys, slopes, pitch_, 1, keys_down_.in(task.scratch), width,
                    result_.in(task.scratch), width, false});
    write(task, step_.outputs[ir::Query], rows, result_);
    const auto add_up = [&](const float* left, const float* right, int64_t columns, float* sums) {
      if (rows.first == 0) std::fill(sums + keys * columns, sums + keys_ * columns, 0.0F);
      simd_.multiply({keys, columns, rows.count, left, 1, pitch_, right, columns, sums, columns,
                      rows.first > 0});
    };
    add_up(slopes, queries, width, key_sums_.in(task.scratch));
    add_up(shares, arriving, value_width, value_sums_.in(task.scratch));
  }

  const Simd& simd_;
  const ir::Step& step_;
  ir::Scoring scoring_;
  bool forward_;
  size_t axis_;  // Of the positions.
  int64_t queries_, keys_, width_, value_width_, heads_, rows_, task_rows_, pitch_;
  int workers_;
  Scratch<float> keys_across_, keys_down_, values_;
  Scratch<float> query_rows_, arriving_, shares_, slopes_, result_, key_sums_, value_sums_;
  Scratch<float> visible_, bias_, drawn_;
};

}  // namespace

std::unique_ptr<Kernel> attention_kernel(const Setting& setting) {
  return std::make_unique<Attention>(setting);
}

}  // namespace onnxgrad::cpu
