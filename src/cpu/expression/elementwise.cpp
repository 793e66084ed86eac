// The kernel for a launch that is only a fused expression. It divides the indices into tasks, and
// runs them in parallel through an ExpressionRunner.
#include <numeric>

#include "core/thread_pool.hpp"
#include "cpu/expression/runner.hpp"

namespace onnxgrad::cpu {
namespace {

/// The number of indices in one task. It must not depend on the number of threads, since it decides
/// how sums are split. Where it can, it gives each task its own outputs of a reduction.
int64_t task_length(const ir::Expression& expression) {
  int64_t length = std::max<int64_t>(8192, expression.size / 64);
  int64_t grain = 1;
  for (const ir::Store& store : expression.stores) {
    if (!store.reduces()) continue;
    const int64_t common = std::lcm(grain, ExpressionRunner::reduction_span(store.view));
    if (common <= expression.size / 4) {
      grain = common;
    } else {
      // Each task needs its own partial results, which must cost little next to its work.
      length = std::max(length, 32 * store.view.distinct_size());
    }
  }
  return round_up(length, std::lcm(grain, kMostLanes));
}

class Elementwise : public Kernel {
 public:
  explicit Elementwise(const KernelSpec& spec)
      : expression_(spec.launch.expression),
        all_{0, spec.launch.expression.size},
        length_(task_length(spec.launch.expression)),
        tasks_(ceil_div(all_.count, length_)),
        workers_(workers_for(
            static_cast<double>(all_.count * (std::ssize(spec.launch.expression.code) + 1)) / 8,
            spec.workers)),
        runner_(spec, *this, tasks_, length_) {}

  void run(const Frame& frame) override {
    // Skip a copy onto itself: the memory plan may give the result the memory of a source that dies
    // here.
    if (const auto& [size, loads, code, stores, overflow_counts] = expression_;
        code.size() == 1 && stores.size() == 1 && overflow_counts.empty() && loads[0].is_plain() &&
        stores[0].view.is_plain() && loads[0].dtype == stores[0].view.dtype &&
        frame.at(loads[0]) == frame.at(stores[0].view)) {
      return;
    }
    runner_.begin(frame);
    parallel_for(tasks_, workers_, [&](int64_t task, int worker) {
      const Range indices = all_.piece(task, length_);
      runner_.run(frame, worker, task, {indices.first, indices.count});
    });
    runner_.finish(frame);
  }

 private:
  const ir::Expression& expression_;
  Range all_;
  int64_t length_, tasks_;
  int workers_;
  ExpressionRunner runner_;
};

}  // namespace

std::unique_ptr<Kernel> elementwise_kernel(const KernelSpec& spec) {
  return std::make_unique<Elementwise>(spec);
}

}  // namespace onnxgrad::cpu
