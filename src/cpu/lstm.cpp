// The LSTM recurrence in both directions. Samples are independent, so threads never meet.
#include "cpu/gemm.hpp"
#include "cpu/thread_pool.hpp"

namespace onnxgrad::cpu {
namespace {

class Lstm : public Kernel {
 public:
  explicit Lstm(const Setting& setting)
      : simd_(setting.simd),
        step_(setting.step),
        forward_(step_.op == ir::Op::Lstm),
        steps_(step_.inputs[0].shape[0]),
        batch_(step_.inputs[0].shape[1]),
        size_(step_.inputs[1].shape[1]),
        depth_(forward_ ? size_ : 4 * size_),
        columns_(forward_ ? 4 * size_ : size_),
        pitch_(round_up(columns_, simd_.lanes)),
        workers_(
            workers_for(static_cast<double>(step_.inputs[0].size() * size_) / 16, setting.workers)),
        task_samples_(std::min<int64_t>(ceil_div(batch_, workers_), 48)),
        packed_(shared_bytes, depth_ * pitch_),
        recurrent_(worker_bytes, task_samples_ * pitch_) {}

  void run(const Frame& frame) override {
    const Block block{depth_, columns_, forward_ ? 1 : size_, forward_ ? size_ : 1};
    pack_right(simd_, {DType::Float32, input(frame, 1), block}, 0, depth_,
               packed_.in(frame.shared_scratch));
    parallel_for(ceil_div(batch_, task_samples_), workers_, [&](int64_t task, int worker) {
      const Range samples = Range{0, batch_}.piece(task, task_samples_);
      float* recurrent = recurrent_.in(frame.scratch_of(worker));
      forward_ ? run_forward(frame, samples, recurrent) : run_backward(frame, samples, recurrent);
    });
  }

 private:
  const float* input(const Frame& frame, int index) const {
    return frame.at<float>(step_.inputs[index]);
  }
  float* output(const Frame& frame, int index) const {
    return frame.at<float>(step_.outputs[index]);
  }

  void multiply(const Frame& frame, Range samples, const float* all_rows, float* result) const {
    simd_.multiply({samples.count, columns_, depth_, all_rows + samples.first * depth_, depth_, 1,
                    packed_.in(frame.shared_scratch), 0, result, pitch_, false});
  }

  void run_forward(const Frame& frame, Range samples, float* recurrent) const {
    const float* hidden = input(frame, 2);
    const float* cell = input(frame, 3);
    for (int64_t time = 0; time < steps_; ++time) {
      multiply(frame, samples, hidden, recurrent);
      const int64_t now = time * batch_ * size_;
      for (int64_t i = 0; i < samples.count; ++i) {
        const int64_t own = (samples.first + i) * size_;
        const int64_t at = now + own;
        simd_.lstm_forward({size_, input(frame, 0) + 4 * at, output(frame, 3) + 4 * at,
                            recurrent + i * pitch_, cell + own},
                           output(frame, 2) + at, output(frame, 0) + at);
      }
      hidden = output(frame, 0) + now;
      cell = output(frame, 2) + now;
    }
    const int64_t first = samples.first * size_;
    std::copy_n(cell + first, samples.count * size_, output(frame, 1) + first);
  }

  void run_backward(const Frame& frame, Range samples, float* recurrent) const {
    const int64_t first = samples.first * size_;
    float* const cell_gradient = output(frame, 2);
    std::copy_n(input(frame, 5) + first, samples.count * size_, cell_gradient + first);
    std::fill_n(recurrent, samples.count * pitch_, 0.0F);
    for (int64_t time = steps_; time-- > 0;) {
      const int64_t now = time * batch_ * size_;
      const float* previous = time > 0 ? input(frame, 2) + now - batch_ * size_ : input(frame, 3);
      for (int64_t i = 0; i < samples.count; ++i) {
        const int64_t own = first + i * size_;
        const int64_t at = now + own;
        simd_.lstm_backward({size_, input(frame, 0) + 4 * at, output(frame, 0) + 4 * at,
                             recurrent + i * pitch_, previous + own},
                            input(frame, 2) + at, input(frame, 4) + at, cell_gradient + own);
      }
      multiply(frame, samples, output(frame, 0) + 4 * now, recurrent);
    }
    simd_.load_block(DType::Float32, recurrent, {samples.count, size_, pitch_, 1},
                     output(frame, 1) + first, size_);
  }

  const Simd& simd_;
  const ir::Step& step_;
  bool forward_;
  int64_t steps_, batch_, size_, depth_, columns_, pitch_;
  int workers_;
  int64_t task_samples_;
  Scratch<float> packed_, recurrent_;
};

}  // namespace

std::unique_ptr<Kernel> lstm_kernel(const Setting& setting) {
  return std::make_unique<Lstm>(setting);
}

}  // namespace onnxgrad::cpu
