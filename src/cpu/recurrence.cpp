// LSTM and GRU over a whole sequence, and their backward pass through time. The inputs' part of the
// gates is computed beforehand, so each time step is one GEMM and then the elementwise cell:
//   forward:   recurrent[samples, G] = h[samples, H] * W^T, with W[G, H] packed once for all steps
//   backward:  dh[samples, H] = dgates[samples, G] * W
// Each thread takes some samples through all time steps, with no barrier. Only where large weights
// serve few samples do the threads divide the columns of each step's GEMM instead.
#include "core/thread_pool.hpp"
#include "cpu/floats.hpp"
#include "cpu/gemm/microkernel.hpp"

namespace onnxgrad::cpu {
namespace {

constexpr int64_t kLargeWeights = l2_floats(1, 2), kBlockOfWeights = l2_floats(1, 8);

class Recurrence : public Kernel {
 public:
  explicit Recurrence(const KernelSpec& spec)
      : simd_(spec.simd),
        launch_(spec.launch),
        cell_(simd_.cells[static_cast<size_t>(std::get<ir::CellKind>(launch_.attributes))]),
        forward_(launch_.op == ir::Op::Recurrence),
        steps_(launch_.inputs[0].shape[0]),
        batch_(launch_.inputs[0].shape[1]),
        size_(launch_.inputs[1].shape[1]),
        depth_(launch_.inputs[1].shape[forward_ ? 1 : 0]),
        columns_(launch_.inputs[1].shape[forward_ ? 0 : 1]),
        pitch_(round_up(columns_, simd_.lanes)),
        // M is estimated from the batch. The real task size depends on the number of threads, which
        // must not affect the choice of microkernel, and so the bits.
        microkernel_(Microkernel::best(
            simd_, {std::min<int64_t>(ceil_div(batch_, 2), 48), columns_, depth_, true},
            launch_.inputs[1].dtype == DType::BFloat16 &&
                launch_.outputs[0].dtype == DType::BFloat16)),
        workers_(
            workers_for(static_cast<double>(launch_.inputs[0].size() * size_) / 16, spec.workers)),
        splits_gemms_(depth_ * columns_ >= kLargeWeights && batch_ < 12 * workers_),
        task_samples_(std::min<int64_t>(ceil_div(batch_, splits_gemms_ ? 1 : workers_), 48)),
        block_columns_(depth_ * columns_ < kLargeWeights
                           ? columns_
                           : round_up(ceil_div(kBlockOfWeights, depth_), simd_.panel_columns)),
        packed_(shared_bytes, microkernel_.b_size(depth_, columns_)),
        recurrent_(worker_bytes, task_samples_ * pitch_),
        gates_(worker_bytes, task_samples_ * 4 * size_),
        hidden_(worker_bytes, task_samples_ * size_),
        packed_a_(worker_bytes, microkernel_.a_size(task_samples_, depth_)) {}

  void run(const Frame& frame) override {
    parallel_for(ceil_div(columns_, simd_.panel_columns), workers_, [&](int64_t panel, int) {
      const ir::View& weight = launch_.inputs[1];
      const Range columns = Range{0, columns_}.piece(panel, simd_.panel_columns);
      const Block block{depth_, columns.count, forward_ ? 1 : size_, forward_ ? size_ : 1};
      const void* start =
          advance(frame.at(weight), columns.first * block.column_stride, size_of(weight.dtype));
      microkernel_.pack_b({weight.dtype, start, block}, 0, depth_,
                          weights_from(frame, columns.first));
    });
    parallel_for(ceil_div(batch_, task_samples_), splits_gemms_ ? 1 : workers_,
                 [&](int64_t task, int worker) {
                   const Range samples = Range{0, batch_}.piece(task, task_samples_);
                   std::byte* const scratch = frame.scratch_of(worker);
                   forward_ ? run_forward(frame, samples, scratch)
                            : run_backward(frame, samples, scratch);
                 });
  }

 private:
  /// The packed weights from column `column` of B on.
  float* weights_from(const Frame& frame, int64_t column) const {
    return packed_.in(frame.shared_scratch) + microkernel_.b_size(depth_, column);
  }
  const float* input(const Frame& frame, int index) const {
    return frame.at<float>(launch_.inputs[index]);
  }
  float* output(const Frame& frame, int index) const {
    return frame.at<float>(launch_.outputs[index]);
  }

  /// The rows of `samples` at one time step, as float32. Gates and hidden states may be stored as
  /// bf16 or fp16.
  FloatRun rows_of(const Frame& frame, const ir::View& view, int64_t time, Range samples,
                   std::byte* scratch) const {
    const int64_t width = view.shape.back();
    return {simd_,
            frame,
            view,
            {(time * batch_ + samples.first) * width, samples.count * width},
            (width == size_ ? hidden_ : gates_).in(scratch)};
  }

  /// Queues the rows of `samples` at one time step for prefetching.
  void prefetch(const Frame& frame, const ir::View& view, Prefetcher::Use use, int64_t time,
                Range samples, Prefetcher& prefetcher) const {
    const auto bytes = static_cast<int64_t>(view.shape.back() * size_of(view.dtype));
    prefetcher.add(frame.at(view) + (time * batch_ + samples.first) * bytes, samples.count * bytes,
                   1, 0, use);
  }

  /// One time step's GEMM: `recurrent_` = `rows` * the packed weights.
  void multiply(const Frame& frame, Range samples, const float* rows, std::byte* scratch,
                int64_t time, Prefetcher prefetcher) const {
    MicrokernelArgs all{};
    microkernel_.set_a(Matrix::of_floats(rows, samples.count, depth_, forward_ ? size_ : 4 * size_),
                       packed_a_.in(scratch), all);
    const auto multiply_columns = [&](Range columns, Prefetcher* next) {
      MicrokernelArgs job = all;
      microkernel_.set_b(weights_from(frame, columns.first), depth_, job);
      job.n = columns.count;
      job.c = recurrent_.in(scratch) + columns.first;
      job.ldc = pitch_;
      job.prefetcher = next;
      microkernel_.multiply(job);
    };
    if (!splits_gemms_) {
      // Multiply all samples by one block of the weights while it is in cache, and prefetch the
      // next block.
      for (int64_t first = 0; first < columns_; first += block_columns_, prefetcher = {}) {
        const int64_t end = std::min(first + block_columns_, columns_);
        if (block_columns_ < columns_)
          prefetcher.add(weights_from(frame, end % columns_),
                         4 * microkernel_.b_size(depth_, block_columns_));
        multiply_columns({first, end - first}, &prefetcher);
      }
      return;
    }
    const int64_t width = batch_ <= 2 ? 8 * simd_.lanes : simd_.panel_columns;
    const int64_t panels = ceil_div(columns_, width);
    const int64_t own = ceil_div(panels, workers_);
    parallel_for(own * workers_, workers_, [&](int64_t task, int /*worker*/) {
      // On odd time steps a worker takes its panels in reverse, so that it starts with the weights
      // that are still in its cache.
      const int64_t panel = time % 2 == 0 ? task : task / own * own + own - 1 - task % own;
      if (panel < panels) multiply_columns(Range{0, columns_}.piece(panel, width), nullptr);
    });
  }

  void run_forward(const Frame& frame, Range samples, std::byte* scratch) const {
    float* const recurrent = recurrent_.in(scratch);
    const int64_t first = samples.first * size_;
    const float* previous_hidden = input(frame, 2) + first;
    const float* previous_cell = input(frame, 3) + first;
    for (int64_t time = 0; time < steps_; ++time) {
      Prefetcher prefetcher;
      prefetch(frame, launch_.inputs[0], Prefetcher::Read, time, samples, prefetcher);
      for (const int index : {0, 2})
        prefetch(frame, launch_.outputs[index], Prefetcher::Write, time, samples, prefetcher);
      multiply(frame, samples, previous_hidden, scratch, time, prefetcher);
      const float* given = rows_of(frame, launch_.inputs[0], time, samples, scratch).read();
      const FloatRun gates = rows_of(frame, launch_.outputs[3], time, samples, scratch);
      const FloatRun hidden = rows_of(frame, launch_.outputs[0], time, samples, scratch);
      float* const cell = output(frame, 2) + time * batch_ * size_ + first;
      for (int64_t i = 0, at = 0; i < samples.count; ++i, at += size_) {
        cell_.forward({size_, given + 4 * at, gates.target() + 4 * at, recurrent + i * pitch_,
                       previous_cell + at},
                      cell + at, hidden.target() + at);
      }
      gates.write();
      hidden.write();
      previous_hidden = microkernel_.is_narrow() ? hidden.target() : hidden.read();
      previous_cell = cell;
    }
    std::copy_n(previous_cell, samples.count * size_, output(frame, 1) + first);
  }

  void run_backward(const Frame& frame, Range samples, std::byte* scratch) const {
    float* const recurrent = recurrent_.in(scratch);
    const int64_t first = samples.first * size_;
    float* const cell_gradient = output(frame, 2) + first;
    std::copy_n(input(frame, 5) + first, samples.count * size_, cell_gradient);
    std::fill_n(recurrent, samples.count * pitch_, 0.0F);
    for (int64_t time = steps_; time-- > 0;) {
      const float* cell = input(frame, 2) + time * batch_ * size_ + first;
      const float* previous = time > 0 ? cell - batch_ * size_ : input(frame, 3) + first;
      const float* gates = rows_of(frame, launch_.inputs[0], time, samples, scratch).read();
      const float* arriving = rows_of(frame, launch_.inputs[4], time, samples, scratch).read();
      const FloatRun result = rows_of(frame, launch_.outputs[0], time, samples, scratch);
      for (int64_t i = 0, at = 0; i < samples.count; ++i, at += size_) {
        cell_.backward({size_, gates + 4 * at, result.target() + 4 * at, recurrent + i * pitch_,
                        previous + at},
                       cell + at, arriving + at, cell_gradient + at);
      }
      result.write();
      Prefetcher prefetcher;
      for (const int index : {0, 2, 4}) {
        if (time > 0)
          prefetch(frame, launch_.inputs[index], Prefetcher::Read, time - 1, samples, prefetcher);
      }
      multiply(frame, samples, microkernel_.is_narrow() ? result.target() : result.read(), scratch,
               time, prefetcher);
    }
    simd_.load_block(DType::Float32, recurrent, {samples.count, size_, pitch_, 1},
                     output(frame, 1) + first, size_);
  }

  const Simd& simd_;
  const ir::Launch& launch_;
  const CellFunctions& cell_;
  bool forward_;
  // Time steps, samples, the hidden size H, the GEMM's K and N, and its result's row stride.
  int64_t steps_, batch_, size_, depth_, columns_, pitch_;
  Microkernel microkernel_;
  int workers_;
  bool splits_gemms_;  // Threads divide each GEMM's columns, and not the samples.
  int64_t task_samples_, block_columns_;
  Scratch<float> packed_, recurrent_, gates_, hidden_, packed_a_;
};

}  // namespace

std::unique_ptr<Kernel> recurrence_kernel(const KernelSpec& spec) {
  return std::make_unique<Recurrence>(spec);
}

}  // namespace onnxgrad::cpu
