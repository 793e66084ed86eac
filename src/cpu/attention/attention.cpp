// Fused attention, forward and backward. For each head, with Q[queries, width], K[keys, width] and
// V[keys, value_width], and with dS the gradient of the scores Q K^T:
//   forward:   P = masked softmax(Q K^T),  O = P V
//   backward:  dP = dO V^T,  dS from P and dP,  dQ = dS K,  dK = dS^T Q,  dV = P^T dO
// As in FlashAttention, the whole score matrix is never stored, and the backward pass recomputes
// it. But there is no online softmax: a block of queries is scored against all keys at once, and
// stays in cache. Trailing keys that the masks hide from the whole block, as causal ones do, are
// skipped.
#include "graph/builders/attention.hpp"

#include "core/convert.hpp"
#include "core/thread_pool.hpp"
#include "cpu/attention/masked_softmax.hpp"
#include "cpu/expression/lanes.hpp"

namespace onnxgrad::cpu {
namespace {

using ir::View;

/// The probabilities are rounded to bf16 where the CPU multiplies that faster. In float32, AMX must
/// split each one into three bf16 for a single use, which costs about half of what it would gain.
/// Halving `widths` accounts for that.
Microkernel microkernel_for(const KernelSpec& spec, int64_t queries, int64_t keys, int64_t widths) {
  const bool is_narrow = spec.launch.inputs[ir::Query].dtype == DType::BFloat16;
  return Microkernel::best(spec.simd, {queries, keys, is_narrow ? widths : widths / 2}, is_narrow);
}

/// dK and dV are sums over a head's queries. With a few long heads, the queries are cut into parts,
/// as in split-K, to make enough tasks. The number of threads plays no role, so the bits do not
/// depend on it.
int64_t backward_parts(int64_t heads, int64_t queries) {
  constexpr int64_t kEnoughTasks = 8, kFewestQueries = 512;
  return power_of_two_below(
      std::max<int64_t>(std::min(ceil_div(kEnoughTasks, heads), queries / kFewestQueries), 1));
}

/// How many keys are multiplied at a time, so that their packed block stays in L2 for all queries
/// of a block.
int64_t key_block_size(const Microkernel& microkernel, int64_t keys, int64_t width) {
  constexpr int64_t kMostFloats = l2_floats(3, 16), kStep = 64;
  return even_length(
      keys, std::max<int64_t>(kMostFloats / microkernel.b_size(kStep, width), 2) * kStep, kStep);
}

class Attention : public Kernel {
 public:
  explicit Attention(const KernelSpec& spec)
      : simd_(spec.simd),
        launch_(spec.launch),
        forward_(launch_.op == ir::Op::Attention),
        axis_(launch_.inputs[ir::Query].shape.size() - 2),
        queries_(launch_.inputs[ir::Query].shape[axis_]),
        keys_(launch_.inputs[ir::Key].shape[axis_]),
        width_(launch_.inputs[ir::Query].shape.back()),
        value_width_(launch_.inputs[ir::ValueHeads].shape.back()),
        heads_(launch_.inputs[ir::Query].size() / (queries_ * width_)),
        microkernel_(microkernel_for(spec, queries_, keys_, width_ + value_width_)),
        rows_(microkernel_.uses_amx() ? even_length(queries_, 128, 2 * Amx::kSide)
                                      : even_length(queries_, 64, 2)),
        task_rows_(forward_
                       ? even_length(queries_, 512, rows_)
                       : round_up(ceil_div(queries_, backward_parts(heads_, queries_)), rows_)),
        parts_(ceil_div(queries_, task_rows_)),
        key_block_(key_block_size(microkernel_, keys_, std::max(width_, value_width_))),
        softmax_(spec, *this, rows_, microkernel_.is_narrow()),
        workers_(workers_for(static_cast<double>(heads_ * queries_ * keys_), spec.workers)) {
    const int64_t widest = simd_.padded(std::max(width_, value_width_));
    const auto right = [&](int64_t depth, int64_t columns) {
      return Scratch<float>(worker_bytes, microkernel_.b_size(depth, columns));
    };
    const auto key_blocks = [&](int64_t columns) {
      return Scratch<float>(
          worker_bytes,
          ceil_div(keys_, key_block_) * microkernel_.b_size(std::min(key_block_, keys_), columns));
    };
    packed_keys_transposed_ = right(width_, keys_);
    values_ = forward_ ? key_blocks(value_width_) : right(value_width_, keys_);
    // The FMA microkernel reads an A that is in scratch, such as P, in place.
    const bool packs = microkernel_.form() != Microkernel::Fma;
    packed_a_ = {
        worker_bytes,
        std::max(microkernel_.a_size(rows_, widest),
                 packs ? microkernel_.a_size(kPackedRows, std::max(key_block_, rows_)) : 0)};
    result_ = {worker_bytes, spare_for(launch_.outputs[0], rows_)};
    if (forward_) return;
    packed_keys_ = key_blocks(width_);
    packed_rows_ = right(rows_, widest);
    for (const size_t operand : {ir::Key, ir::ValueHeads}) {
      sums_[operand] =
          parts_ > 1 ? Scratch<float>(shared_bytes, heads_ * parts_ * part_size(operand))
                     : Scratch<float>(worker_bytes, spare_for(launch_.outputs[operand], keys_));
    }
  }

  void run(const Frame& frame) override {
    parallel_for(heads_ * parts_, workers_, [&](int64_t index, int worker) {
      HeadTask task{{frame, frame.scratch_of(worker), index / parts_}, index % parts_};
      const Range queries = Range{0, queries_}.piece(task.part, task_rows_);
      const Matrix keys = rows_of(task, ir::Key, {0, keys_});
      const Matrix values = rows_of(task, ir::ValueHeads, {0, keys_});
      pack(task, keys.transposed(), packed_keys_transposed_);
      if (!forward_) pack(task, values.transposed(), values_);
      pack_key_blocks(task, forward_ ? values : keys, forward_ ? values_ : packed_keys_);
      for (int64_t block = 0; block * rows_ < queries.count; ++block)
        run_block(task, queries.piece(block, rows_));
      if (forward_ || parts_ > 1) return;
      for (const size_t operand : {ir::Key, ir::ValueHeads}) {
        if (!writes_in_place(launch_.outputs[operand]))
          write(task, launch_.outputs[operand], {0, keys_}, sums_[operand].in(task.scratch));
      }
    });
    if (forward_ || parts_ == 1) return;
    // Add up the parts' partial dK and dV.
    parallel_for(2 * heads_, workers_, [&](int64_t index, int /*worker*/) {
      const HeadTask task{{frame, nullptr, index / 2}, 0};
      const size_t operand = index % 2 == 0 ? ir::Key : ir::ValueHeads;
      float* const total = sums_of(task, operand).c;
      simd_.sum_floats(total, total + part_size(operand), {parts_ - 1, part_size(operand), 0, 1});
      write(task, launch_.outputs[operand], {0, keys_}, total);
    });
  }

 private:
  static constexpr int64_t kPackedRows = 64;  // Rows of A that are packed at a time.

  struct HeadTask : MaskedSoftmax::HeadWork {
    int64_t part;  // Which `task_rows_` queries of the head.
  };

  static void* row_of(const HeadTask& task, const View& output, int64_t row) {
    return const_cast<void*>(rows_of_head(task.frame, output, task.head, {row, 1}).data);
  }

  Matrix rows_of(const HeadTask& task, size_t operand, Range rows) const {
    return rows_of_head(task.frame, launch_.inputs[operand], task.head, rows);
  }

  void pack(const HeadTask& task, const Matrix& matrix, const Scratch<float>& target) const {
    microkernel_.pack_b(matrix, 0, matrix.block.rows, target.in(task.scratch));
  }

  float* key_block_in(const HeadTask& task, const Scratch<float>& key_blocks, int64_t index,
                      int64_t columns) const {
    return key_blocks.in(task.scratch) + index * microkernel_.b_size(key_block_, columns);
  }
  /// Packs a [keys, columns] matrix as the B of a GEMM that sums over keys, in KC blocks of
  /// `key_block_`.
  void pack_key_blocks(const HeadTask& task, const Matrix& matrix,
                       const Scratch<float>& target) const {
    for (int64_t index = 0; index * key_block_ < keys_; ++index) {
      const Range keys = Range{0, keys_}.piece(index, key_block_);
      microkernel_.pack_b(matrix.part(keys, {0, matrix.block.columns}), 0, keys.count,
                          key_block_in(task, target, index, matrix.block.columns));
    }
  }

  /// Computes Q K^T, or dP = dO V^T if `of_gradient`, for the queries `rows` and the first `keys`
  /// keys.
  void score(const HeadTask& task, bool of_gradient, Range rows, int64_t keys) const {
    const Lines<float> target = softmax_.products(task, of_gradient);
    const float* const right = (of_gradient ? values_ : packed_keys_transposed_).in(task.scratch);
    MicrokernelArgs job = into(target.first, 0, target.pitch);
    Prefetcher prefetcher;
    softmax_.prefetch(task, of_gradient, rows, prefetcher);
    job.prefetcher = &prefetcher;
    microkernel_.set_a(rows_of(task, of_gradient ? ir::OutputGradient : ir::Query, rows),
                       packed_a_.in(task.scratch), job);
    for (int64_t first = 0; first < keys; first += key_block_, job.c += key_block_) {
      job.n = std::min(key_block_, keys - first);
      microkernel_.set_b(right + microkernel_.b_size(job.k, first), job.k, job);
      microkernel_.multiply(job);
    }
  }

  /// A GEMM whose B is `right`, which was packed with `depth` rows. `job` says where C goes.
  void multiply(const HeadTask& task, const Matrix& left, const float* right, int64_t depth,
                MicrokernelArgs job) const {
    microkernel_.set_b(right, depth, job);
    for (int64_t index = 0; index * kPackedRows < left.block.rows;
         ++index, job.c += kPackedRows * job.ldc) {
      const Range rows = Range{0, left.block.rows}.piece(index, kPackedRows);
      microkernel_.set_a(left.part(rows, {0, left.block.columns}), packed_a_.in(task.scratch), job);
      microkernel_.multiply(job);
    }
  }
  static MicrokernelArgs into(float* sums, int64_t columns, int64_t pitch) {
    MicrokernelArgs job{};
    job.n = columns;
    job.c = sums;
    job.ldc = pitch;
    return job;
  }

  /// Whether the microkernel can accumulate straight into `output`, with no copy through scratch.
  bool writes_in_place(const View& output) const {
    return !microkernel_.is_narrow() && output.dtype == DType::Float32 &&
           output.shape.back() == simd_.padded(output.shape.back());
  }
  int64_t spare_for(const View& output, int64_t rows) const {
    return writes_in_place(output) ? 0 : rows * simd_.padded(output.shape.back());
  }
  /// A job whose C is the rows of `output` from `first` on, or `spare` if it cannot write there.
  MicrokernelArgs into(const HeadTask& task, const View& output, int64_t first,
                       const Scratch<float>& spare) const {
    const int64_t columns = output.shape.back();
    return writes_in_place(output) ? into(static_cast<float*>(row_of(task, output, first)), columns,
                                          output.strides[axis_])
                                   : into(spare.in(task.scratch), columns, simd_.padded(columns));
  }

  int64_t part_size(size_t operand) const {
    return keys_ * simd_.padded(launch_.outputs[operand].shape.back());
  }
  /// A job whose C is where this task accumulates dK or dV.
  MicrokernelArgs sums_of(const HeadTask& task, size_t operand) const {
    const View& output = launch_.outputs[operand];
    if (parts_ == 1) return into(task, output, 0, sums_[operand]);
    return into(sums_[operand].in(task.frame.shared_scratch) +
                    (task.head * parts_ + task.part) * part_size(operand),
                output.shape.back(), simd_.padded(output.shape.back()));
  }

  /// Converts and stores `rows` of an output from `source`, whose rows are padded to whole vectors.
  void write(const HeadTask& task, const View& view, Range rows, const float* source) const {
    const int64_t columns = view.shape.back();
    const int64_t together = columns == simd_.padded(columns) ? rows.count : 1;
    for (int64_t i = 0; i < rows.count; i += together) {
      store_lanes(simd_, source + i * simd_.padded(columns),
                  {together, columns, view.strides[axis_], 1}, view.dtype,
                  row_of(task, view, rows.first + i));
    }
  }

  /// Queues a slice of the next head's operands, in proportion to the queries `rows`. Likewise for
  /// this head's outputs, except those that a GEMM writes directly, and so fetches as it goes.
  void prefetch(const HeadTask& task, Range rows, Prefetcher& prefetcher) const {
    const auto add = [&](int64_t head, const View& view, Prefetcher::Use use) {
      const int64_t length = view.shape[axis_], first = rows.first * length / queries_;
      rows_of_head(task.frame, view, head, {first, rows.end() * length / queries_ - first})
          .prefetch(prefetcher, use);
    };
    for (const size_t operand : {ir::Key, ir::ValueHeads, ir::Query, ir::OutputGradient}) {
      if (operand < launch_.inputs.size() && task.head + 1 < heads_ && parts_ == 1)
        add(task.head + 1, launch_.inputs[operand], Prefetcher::Read);
    }
    for (const size_t result : {ir::Query, ir::Key, ir::ValueHeads}) {
      if (result >= launch_.outputs.size() || (parts_ > 1 && result > 0)) continue;
      if (microkernel_.uses_amx() || !writes_in_place(launch_.outputs[result]))
        add(task.head, launch_.outputs[result], Prefetcher::Write);
    }
  }

  /// Computes `rows` of O = P V, or of dQ = dS K. `right` holds V or K, from `pack_key_blocks`.
  void multiply_over_keys(const HeadTask& task, Matrix probabilities, const Scratch<float>& right,
                          const View& output, Range rows) const {
    if (microkernel_.is_narrow()) {
      // Rounded up to whole KR steps and AMX tiles, A can be read in place. The extra rows of the
      // result go no further than scratch.
      probabilities.block.columns = round_up(probabilities.block.columns, microkernel_.kr());
      if (microkernel_.uses_amx()) probabilities.block.rows = round_up(rows.count, Amx::kSide);
    }
    MicrokernelArgs job = into(task, output, rows.first, result_);
    for (int64_t index = 0; index * key_block_ < probabilities.block.columns; ++index) {
      job.accumulate = index > 0;
      multiply(task,
               probabilities.part({0, probabilities.block.rows},
                                  Range{0, probabilities.block.columns}.piece(index, key_block_)),
               key_block_in(task, right, index, job.n),
               Range{0, keys_}.piece(index, key_block_).count, job);
    }
    if (!writes_in_place(output)) write(task, output, rows, result_.in(task.scratch));
  }

  /// Accumulates dK += dS^T Q, or dV += P^T dO, over the queries `rows`. The task's first block
  /// overwrites the sums, and zeroes those of the keys that it skips.
  void accumulate_over_queries(const HeadTask& task, const Matrix& probabilities, size_t operand,
                               Range rows, MicrokernelArgs sums) const {
    sums.accumulate = rows.first > task.part * task_rows_;
    for (int64_t key = probabilities.block.columns; !sums.accumulate && key < keys_; ++key)
      std::fill_n(sums.c + key * sums.ldc, simd_.padded(sums.n), 0.0F);
    pack(task, rows_of(task, operand, rows), packed_rows_);
    multiply(task, probabilities.transposed(), packed_rows_.in(task.scratch), rows.count, sums);
  }

  void run_block(HeadTask& task, Range rows) const {
    const int64_t keys = softmax_.reach(task, rows);
    score(task, false, rows, keys);
    if (!forward_) score(task, true, rows, keys);
    Prefetcher prefetcher;
    prefetch(task, rows, prefetcher);
    softmax_.compute(task, rows, keys, prefetcher);
    const Matrix probabilities = softmax_.result(task, false, rows, keys);
    if (forward_) return multiply_over_keys(task, probabilities, values_, launch_.outputs[0], rows);
    const Matrix score_gradients = softmax_.result(task, true, rows, keys);
    multiply_over_keys(task, score_gradients, packed_keys_, launch_.outputs[ir::Query], rows);
    accumulate_over_queries(task, score_gradients, ir::Query, rows, sums_of(task, ir::Key));
    accumulate_over_queries(task, probabilities, ir::OutputGradient, rows,
                            sums_of(task, ir::ValueHeads));
  }

  const Simd& simd_;
  const ir::Launch& launch_;
  bool forward_;
  size_t axis_;  // The sequence axis.
  int64_t queries_, keys_, width_, value_width_, heads_;
  Microkernel microkernel_;
  // Queries per block, queries per task, tasks per head, and keys per block.
  int64_t rows_, task_rows_, parts_, key_block_;
  MaskedSoftmax softmax_;
  int workers_;
  // The first four are packed as B: K^T, K, V (V^T in the backward pass), and a block of Q or dO.
  // The last two hold packed A, and a block of O or dQ.
  Scratch<float> packed_keys_transposed_, packed_keys_, values_, packed_rows_, packed_a_, result_;
  std::array<Scratch<float>, 3> sums_;  // dK and dV, indexed by ir::Key and ir::ValueHeads.
};

}  // namespace

std::unique_ptr<Kernel> attention_kernel(const KernelSpec& spec) {
  return std::make_unique<Attention>(spec);
}

}  // namespace onnxgrad::cpu
