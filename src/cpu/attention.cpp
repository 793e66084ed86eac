// Attention in both directions, some queries at a time. Their scores never leave the cache, and the
// backward pass computes them again. The last keys are left out where masks hide them from all of
// those queries.
#include "graph/attention.hpp"

#include "core/convert.hpp"
#include "cpu/lanes.hpp"
#include "cpu/multiplier.hpp"
#include "cpu/thread_pool.hpp"
#include "cpu/view_walk.hpp"

namespace onnxgrad::cpu {
namespace {

using ir::View;

constexpr int64_t kMostQueries = 64;

/// Shares are rounded to bfloat16 where the CPU multiplies that faster. Float32
/// gains nothing on AMX, since each share would be split for a single use.
Multiplier multiplier_for(const Setting& setting, const Extent& extent) {
  const bool is_narrow = setting.step.inputs[ir::Query].dtype == DType::BFloat16;
  const Multiplier best = Multiplier::best(setting.simd, extent, is_narrow);
  return best.is_narrow() ? best : Multiplier(setting.simd);
}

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
        multiplier_(multiplier_for(setting, {std::min(queries_, kMostQueries), keys_, width_})),
        rows_(round_up(ceil_div(queries_, ceil_div(queries_, kMostQueries)),
                       multiplier_.has_tiles() ? Amx::kSide : 2)),
        // The gradients of a head's keys and values are sums over its queries, kept on one thread.
        task_rows_(forward_ ? 8 * rows_ : queries_),
        pitch_(simd_.padded(keys_) + kMostLanes),
        workers_(workers_for(static_cast<double>(heads_ * queries_ * keys_), setting.workers)) {
    const int64_t widest = simd_.padded(std::max(width_, value_width_));
    const auto right = [&](int64_t depth, int64_t columns) {
      return Scratch<float>(worker_bytes, multiplier_.right_size(depth, columns));
    };
    keys_across_ = right(width_, keys_);
    values_ = forward_ ? right(keys_, value_width_) : right(value_width_, keys_);
    // Floats are multiplied where they are, if that is in scratch.
    left_ = {
        worker_bytes,
        multiplier_.left_size(kMostQueries,
                              multiplier_.is_narrow() ? std::max({keys_, widest, rows_}) : widest)};
    shares_ = {worker_bytes, rows_ * pitch_};
    result_ = spare_for(step_.outputs[0], rows_);
    visible_ = {worker_bytes, keys_};
    bias_ = {worker_bytes, keys_};
    drawn_ = {worker_bytes, simd_.padded(keys_)};
    if (forward_) return;
    keys_down_ = right(keys_, width_);
    rows_down_ = right(rows_, widest);
    slopes_ = {worker_bytes, rows_ * pitch_};
    key_sums_ = spare_for(step_.outputs[ir::Key], keys_);
    value_sums_ = spare_for(step_.outputs[ir::Contents], keys_);
  }

  void run(const Frame& frame) override {
    const int64_t pieces = ceil_div(queries_, task_rows_);
    parallel_for(heads_ * pieces, workers_, [&](int64_t index, int worker) {
      Task task{frame, frame.scratch_of(worker), index / pieces};
      task.visible.first = row_of(task, step_.inputs[ir::Visible], 0);
      task.bias.first = row_of(task, step_.inputs[ir::Bias], 0);
      const Range queries = Range{0, queries_}.piece(index % pieces, task_rows_);
      const Matrix keys = rows_of(task, ir::Key, {0, keys_});
      const Matrix values = rows_of(task, ir::Contents, {0, keys_});
      pack(task, keys.transposed(), keys_across_);
      pack(task, forward_ ? values : values.transposed(), values_);
      if (!forward_) pack(task, keys, keys_down_);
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

  Matrix rows_of(const Task& task, size_t operand, Range rows) const {
    const View& view = step_.inputs[operand];
    return {view.dtype,
            row_of(task, view, rows.first),
            {rows.count, view.shape.back(), view.strides[axis_], view.strides.back()}};
  }

  void pack(const Task& task, const Matrix& matrix, const Scratch<float>& target) const {
    multiplier_.pack_right(matrix, 0, matrix.block.rows, target.in(task.scratch));
  }

  /// `right` was packed with that depth. `job` says where the result goes.
  void multiply(const Task& task, const Matrix& left, const Scratch<float>& right, int64_t depth,
                Multiplication job) const {
    multiplier_.set_left(left, left_.in(task.scratch), job);
    multiplier_.set_right(right.in(task.scratch), depth, job);
    multiplier_.multiply(job);
  }
  static Multiplication into(float* sums, int64_t columns, int64_t pitch) {
    Multiplication job{};
    job.columns = columns;
    job.c = sums;
    job.c_pitch = pitch;
    return job;
  }

  bool takes_sums(const View& output) const {
    return output.dtype == DType::Float32 &&
           output.shape.back() == simd_.padded(output.shape.back());
  }
  Scratch<float> spare_for(const View& output, int64_t rows) {
    return {worker_bytes, takes_sums(output) ? 0 : rows * simd_.padded(output.shape.back())};
  }
  /// For the rows of an output from `first` on: the output itself, or else `spare`.
  Multiplication into(const Task& task, const View& output, int64_t first,
                      const Scratch<float>& spare) const {
    const int64_t columns = output.shape.back();
    return takes_sums(output) ? into(static_cast<float*>(row_of(task, output, first)), columns,
                                     output.strides[axis_])
                              : into(spare.in(task.scratch), columns, simd_.padded(columns));
  }

  /// Completes what `into` began.
  void write(const Task& task, const View& view, Range rows, const Scratch<float>& source) const {
    if (takes_sums(view)) return;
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
      const int64_t length = step_.inputs[operand].shape[axis_],
                    first = rows.first * length / queries_;
      rows_of(next, operand, {first, rows.end() * length / queries_ - first}).announce(ahead);
    }
  }

  /// Returns the scores.
  Matrix score(Task& task, Range rows) const {
    const int64_t keys = reach_of(task, rows);
    Multiplication job = into(shares_.in(task.scratch), keys, pitch_);
    Ahead ahead;
    announce_next_head(task, rows, ahead);
    job.ahead = &ahead;
    multiply(task, rows_of(task, ir::Query, rows), keys_across_, width_, job);
    return Matrix::of_floats(job.c, rows.count, keys, pitch_);
  }

  /// Writes `rows` of an output.
  void weigh(const Task& task, const Matrix& shares, const Scratch<float>& right,
             const View& output, Range rows) const {
    multiply(task, shares, right, keys_, into(task, output, rows.first, result_));
    write(task, output, rows, result_);
  }

  /// Adds what `rows` of an operand bring to each key.
  void add_up(const Task& task, const Matrix& shares, size_t operand, Range rows,
              const Multiplication& sums) const {
    const Range keys{0, shares.block.columns};
    for (int64_t key = keys.count; rows.first == 0 && key < keys_; ++key)
      std::fill_n(sums.c + key * sums.c_pitch, simd_.padded(sums.columns), 0.0F);
    pack(task, rows_of(task, operand, rows), rows_down_);
    for (int64_t index = 0; index * kMostQueries < keys.count; ++index) {
      const Range some = keys.piece(index, kMostQueries);
      Multiplication job = sums;
      job.c += some.first * job.c_pitch;
      job.accumulate = rows.first > 0;
      multiply(task, shares.transposed().part(some, {0, rows.count}), rows_down_, rows.count, job);
    }
  }

  void run_forward(Task& task, Range rows) const {
    const Matrix shares = score(task, rows);
    for (int64_t i = 0; i < rows.count; ++i) {
      simd_.attend(score_row(task, rows.first + i, shares.block.columns),
                   shares_.in(task.scratch) + i * pitch_, nullptr);
    }
    weigh(task, shares, values_, step_.outputs[0], rows);
  }

  void run_backward(Task& task, Range rows) const {
    const Matrix shares = score(task, rows);
    const int64_t keys = shares.block.columns;
    float* const products = slopes_.in(task.scratch);
    multiply(task, rows_of(task, ir::Arriving, rows), values_, value_width_,
             into(products, keys, pitch_));
    for (int64_t i = 0; i < rows.count; ++i) {
      simd_.attend(score_row(task, rows.first + i, keys), shares_.in(task.scratch) + i * pitch_,
                   products + i * pitch_);
    }
    const Matrix slopes = Matrix::of_floats(products, rows.count, keys, pitch_);
    weigh(task, slopes, keys_down_, step_.outputs[ir::Query], rows);
    add_up(task, slopes, ir::Query, rows, into(task, step_.outputs[ir::Key], 0, key_sums_));
    add_up(task, shares, ir::Arriving, rows,
           into(task, step_.outputs[ir::Contents], 0, value_sums_));
  }

  const Simd& simd_;
  const ir::Step& step_;
  ir::Scoring scoring_;
  bool forward_;
  size_t axis_;  // Of the positions.
  int64_t queries_, keys_, width_, value_width_, heads_;
  Multiplier multiplier_;
  int64_t rows_, task_rows_, pitch_;
  int workers_;
  Scratch<float> keys_across_, keys_down_, values_, rows_down_, left_;
  Scratch<float> shares_, slopes_, result_, key_sums_, value_sums_;
  Scratch<float> visible_, bias_, drawn_;
};

}  // namespace

std::unique_ptr<Kernel> attention_kernel(const Setting& setting) {
  return std::make_unique<Attention>(setting);
}

}  // namespace onnxgrad::cpu
