// The kernel for HostCall, an operation that is written as a plain C++ function on tensors. If the
// function declares batch axes, their items are divided among the threads.
#include <atomic>

#include "core/convert.hpp"
#include "core/thread_pool.hpp"
#include "cpu/kernels.hpp"

namespace onnxgrad::cpu {
namespace {

class HostCall : public Kernel {
 public:
  explicit HostCall(const KernelSpec& spec)
      : launch_(spec.launch), host_(*std::get<ir::HostFunction>(launch_.attributes)) {
    if (host_.batch_rank == 0) return;
    const ir::View& first = launch_.inputs[0];
    for (int axis = 0; axis < host_.batch_rank; ++axis) items_ *= first.shape[axis];
    workers_ = workers_for(8 * static_cast<double>(first.size()), spec.workers);
  }

  void run(const Frame& frame) override {
    if (workers_ == 1) return call(frame, {0, items_});
    const int64_t length = ceil_div(items_, 4 * int64_t{workers_});
    std::atomic<bool> lacks_memory = false;
    parallel_for(ceil_div(items_, length), workers_, [&](int64_t task, int /*worker*/) {
      try {
        call(frame, Range{0, items_}.piece(task, length));
      } catch (const std::bad_alloc&) {
        lacks_memory = true;
      }
    });
    if (lacks_memory) throw std::bad_alloc();
  }

 private:
  /// Calls the function on some items of the batch, with the batch axes flattened into one.
  void call(const Frame& frame, Range items) const {
    const auto tensors = [&](const std::vector<ir::View>& views) {
      std::vector<Tensor> all;
      for (const ir::View& view : views) {
        Shape shape(view.shape.begin() + host_.batch_rank, view.shape.end());
        if (host_.batch_rank > 0) shape.insert(shape.begin(), items.count);
        const int64_t first = items.first * (view.size() / items_);
        all.emplace_back(view.dtype, shape, row_major(shape),
                         advance(frame.at(view), first, size_of(view.dtype)));
      }
      return all;
    };
    host_.kernel(tensors(launch_.inputs), tensors(launch_.outputs));
  }

  const ir::Launch& launch_;
  const ir::Host& host_;
  int64_t items_ = 1;
  int workers_ = 1;
};

}  // namespace

std::unique_ptr<Kernel> host_call_kernel(const KernelSpec& spec) {
  return std::make_unique<HostCall>(spec);
}

}  // namespace onnxgrad::cpu
