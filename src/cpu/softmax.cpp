// Softmax, log-softmax and cross-entropy along the last axis, one row at a time. For each row x,
// cross-entropy gives the loss, logsumexp(x) - x[label], and also logsumexp(x).
#include "core/thread_pool.hpp"
#include "cpu/floats.hpp"

namespace onnxgrad::cpu {
namespace {

using ir::Op;

class Softmax : public Kernel {
 public:
  explicit Softmax(const KernelSpec& spec)
      : simd_(spec.simd),
        launch_(spec.launch),
        x_(launch_.inputs[0]),
        length_(x_.shape.back()),
        rows_{0, x_.size() / length_},
        workers_(workers_for(static_cast<double>(x_.size()), spec.workers)),
        row_(worker_bytes,
             x_.dtype == DType::Float32 && launch_.outputs[0].dtype == x_.dtype ? 0 : length_) {}

  void run(const Frame& frame) override {
    const int64_t task_rows = ceil_div(8192, length_);
    parallel_for(ceil_div(rows_.count, task_rows), workers_, [&](int64_t task, int worker) {
      const Range rows = rows_.piece(task, task_rows);
      for (int64_t row = rows.first; row < rows.end(); ++row) run_row(frame, worker, row);
    });
  }

 private:
  void run_row(const Frame& frame, int worker, int64_t row) const {
    float* const scratch = row_.in(frame.scratch_of(worker));
    const Range run{row * length_, length_};
    const float* values = FloatRun(simd_, frame, x_, run, scratch).read();
    if (launch_.op == Op::CrossEntropy) {
      // A Check primitive reports a label out of range. Clamping only keeps the read in bounds.
      const int64_t label =
          std::clamp<int64_t>(frame.at<int64_t>(launch_.inputs[1])[row], 0, length_ - 1);
      const LogSumExp total = simd_.softmax(values, length_, true, nullptr);
      frame.at<float>(launch_.outputs[0])[row] = (total.largest - values[label]) + total.rest;
      frame.at<float>(launch_.outputs[1])[row] = total.largest + total.rest;
      return;
    }
    const FloatRun result(simd_, frame, launch_.outputs[0], run, scratch);
    simd_.softmax(values, length_, launch_.op == Op::LogSoftmax, result.target());
    result.write();
  }

  const Simd& simd_;
  const ir::Launch& launch_;
  const ir::View& x_;
  int64_t length_;
  Range rows_;
  int workers_;
  Scratch<float> row_;
};

}  // namespace

std::unique_ptr<Kernel> softmax_kernel(const KernelSpec& spec) {
  return std::make_unique<Softmax>(spec);
}

}  // namespace onnxgrad::cpu
