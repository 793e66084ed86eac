// A step that is an expression alone.
#include <numeric>

#include "core/thread_pool.hpp"
#include "cpu/interpreter.hpp"

namespace onnxgrad::cpu {
namespace {

/// The indices in one task. It must not depend on the threads, since sums are split by it.
int64_t task_length(const ir::Expression& expression) {
  int64_t length = std::max<int64_t>(8192, expression.size / 64);
  int64_t grain = 1;
  for (const ir::Store& store : expression.stores) {
    if (!store.reduces()) continue;
    const int64_t common = std::lcm(grain, Interpreter::reduction_span(store.view));
    if (common <= expression.size / 4) {
      grain = common;
    } else {
      // Each task has its own totals, which must cost little beside its work.
      length = std::max(length, 32 * store.view.distinct_size());
    }
  }
  return round_up(length, std::lcm(grain, kMostLanes));
}

class Elementwise : public Kernel {
 public:
  explicit Elementwise(const Setting& setting)
      : expression_(setting.step.expression),
        all_{0, setting.step.expression.size},
        length_(task_length(setting.step.expression)),
        tasks_(ceil_div(all_.count, length_)),
        workers_(workers_for(
            static_cast<double>(all_.count * (std::ssize(setting.step.expression.code) + 1)) / 8,
            setting.workers)),
        interpreter_(setting, *this, tasks_, length_) {}

  void run(const Frame& frame) override {
    // A copy whose source has died may have been given that very memory.
    if (const auto& [size, loads, code, stores, tallies] = expression_;
        code.size() == 1 && stores.size() == 1 && tallies.empty() && loads[0].is_plain() &&
        stores[0].view.is_plain() && loads[0].dtype == stores[0].view.dtype &&
        frame.at(loads[0]) == frame.at(stores[0].view)) {
      return;
    }
    interpreter_.begin(frame);
    parallel_for(tasks_, workers_, [&](int64_t task, int worker) {
      const Range indices = all_.piece(task, length_);
      interpreter_.run(frame, worker, task, {indices.first, indices.count});
    });
    interpreter_.finish(frame);
  }

 private:
  const ir::Expression& expression_;
  Range all_;
  int64_t length_, tasks_;
  int workers_;
  Interpreter interpreter_;
};

}  // namespace

std::unique_ptr<Kernel> elementwise_kernel(const Setting& setting) {
  return std::make_unique<Elementwise>(setting);
}

}  // namespace onnxgrad::cpu
