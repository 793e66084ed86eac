// One process-wide table holds the device copies, keyed by the end of their host address range.
#include "core/device_copy.hpp"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "core/fail.hpp"
#include "core/platform/memory.hpp"

namespace onnxgrad {

struct DeviceCopy::Copy {
  enum Newest : uint8_t { Both, Host, Gpu };

  char *start, *end;  // On the host.
  std::weak_ptr<const void> owner;
  std::shared_ptr<Queue> queue;  // The last to use it.
  char* address = nullptr;
  std::shared_ptr<void> memory{};  // Null if it is borrowed.
  Newest newest = Host;
  bool is_dropped = false;

  char* address_of(const void* element) const {
    return address + (static_cast<const char*>(element) - start);
  }
  void download() {
    if (newest != Gpu) return;
    queue->download(start, address, end - start);
    newest = Both;
  }
};

namespace {

struct DeviceCopies {
  std::mutex mutex;
  std::map<const char*, std::shared_ptr<DeviceCopy::Copy>> by_end;  // None overlap.
};

std::atomic<bool> has_device_copies = false;

/// It is never destroyed, since the driver may have shut down by then.
DeviceCopies& device_copies() {
  static auto* const table = new DeviceCopies;
  return *table;
}

/// The bytes from the first element in memory to the last, counted from element zero.
std::pair<int64_t, int64_t> reach_of(DType dtype, const Shape& shape, const Strides& strides) {
  const auto size = static_cast<int64_t>(size_of(dtype));
  int64_t low = 0, high = size;
  for (size_t axis = 0; axis < shape.size(); ++axis)
    (strides[axis] < 0 ? low : high) += (shape[axis] - 1) * strides[axis] * size;
  return {low, high};
}

std::pair<char*, char*> extent_of(const Tensor& tensor) {
  auto* const first = static_cast<char*>(const_cast<void*>(DeviceCopy::identity_of(tensor)));
  const auto [low, high] = reach_of(tensor.dtype(), tensor.shape(), tensor.strides());
  return {first + low, first + high};
}

/// Visits the device copies that overlap `tensor`. Drops those for which `visit` returns true, and
/// those whose host memory has been freed.
template <class Visit>
void each_overlapping(const Tensor& tensor, const Visit& visit) {
  const auto [start, end] = extent_of(tensor);
  auto& all = device_copies().by_end;
  for (auto at = all.upper_bound(start); at != all.end() && at->second->start < end;) {
    DeviceCopy::Copy& copy = *at->second;
    copy.is_dropped = copy.owner.expired() || visit(at->second);
    at = copy.is_dropped ? all.erase(at) : std::next(at);
  }
}

void enter(const std::shared_ptr<DeviceCopy::Copy>& copy) {
  device_copies().by_end[copy->end] = copy;
  has_device_copies = true;
}

bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kDeviceAlignment == 0;
}

}  // namespace

DeviceCopy::DeviceCopy(Tensor tensor, bool may_be_written)
    : tensor_(std::move(tensor)), may_be_written_(may_be_written) {
  if (may_be_written && !tensor_.owner_) fail("internal error: state must own its memory");
}

void DeviceCopy::attach(const std::shared_ptr<Queue>& queue) {
  const std::pair<char*, char*> extent = extent_of(tensor_);
  bool is_alone = true;
  copy_ = nullptr;
  each_overlapping(tensor_, [&](const std::shared_ptr<Copy>& other) {
    if (other->memory && other->queue->ordinal() == queue->ordinal() &&
        other->start <= extent.first && extent.second <= other->end &&
        is_aligned(other->address_of(tensor_.data_))) {
      copy_ = other;
      return false;
    }
    other->download();
    is_alone = may_be_written_;
    return may_be_written_;
  });
  if (copy_) return;
  const auto copy =
      std::make_shared<Copy>(Copy{extent.first, extent.second, tensor_.owner_, queue});
  const size_t padding = (extent.first - static_cast<char*>(tensor_.data_)) % kDeviceAlignment;
  copy->memory = queue->allocate(padding + (extent.second - extent.first));
  copy->address = static_cast<char*>(copy->memory.get()) + padding;
  if (is_alone && tensor_.owner_) enter(copy);
  copy_ = copy;
}

void* DeviceCopy::on(const std::shared_ptr<Queue>& queue, bool will_write) {
  if (tensor_.size() == 0) return nullptr;
  const std::lock_guard lock(device_copies().mutex);
  if (!copy_ || copy_->is_dropped) attach(queue);
  Copy& copy = *copy_;
  if (copy.queue != queue) {
    copy.queue->wait();
    copy.queue = queue;
  }
  if (copy.newest == Copy::Host) {
    queue->upload(copy.address, copy.start, copy.end - copy.start);
    copy.newest = Copy::Both;
  }
  if (will_write) copy.newest = Copy::Gpu;
  return copy.address_of(tensor_.data_);
}

void DeviceCopy::bring_home(const Tensor& tensor, bool will_write) {
  if (!has_device_copies.load(std::memory_order_acquire) || tensor.size() == 0) return;
  const std::lock_guard lock(device_copies().mutex);
  each_overlapping(tensor, [&](const std::shared_ptr<Copy>& copy) {
    copy->download();
    if (will_write) copy->newest = Copy::Host;
    return will_write && !copy->memory;
  });
}

void DeviceCopy::sweep() {
  const std::lock_guard lock(device_copies().mutex);
  std::erase_if(device_copies().by_end, [](const auto& entry) {
    const Copy& copy = *entry.second;
    return entry.second.use_count() == 1 && (copy.newest != Copy::Gpu || copy.owner.expired());
  });
  has_device_copies = !device_copies().by_end.empty();
}

Tensor DeviceCopy::borrow(DType dtype, const Shape& shape, const Strides& strides, void* address,
                          std::shared_ptr<const void> owner, const std::shared_ptr<Queue>& queue) {
  if (std::ranges::count(shape, 0) != 0) return {dtype, shape};
  const auto [low, high] = reach_of(dtype, shape, strides);
  // Pages of this that are never used cost nothing.
  std::shared_ptr<void> home = allocate(high - low);
  char* const start = static_cast<char*>(home.get());
  const std::shared_ptr<void> both(
      start + high - low, [kept = std::pair(home, std::move(owner))](char* end) mutable {
        const auto released = std::move(kept);  // After the lock, since an owner may run any code.
        const std::lock_guard lock(device_copies().mutex);
        device_copies().by_end.erase(end);
      });
  Tensor tensor(dtype, shape, strides, start - low, both);
  const std::lock_guard lock(device_copies().mutex);
  each_overlapping(tensor, [](const std::shared_ptr<Copy>&) { return true; });
  enter(std::make_shared<Copy>(Copy{start, start + high - low, home, queue,
                                    static_cast<char*>(address) + low, nullptr, Copy::Gpu}));
  return tensor;
}

void* DeviceCopy::borrowed(const Tensor& tensor, const Queue& queue) {
  if (!has_device_copies.load(std::memory_order_acquire) || tensor.size() == 0) return nullptr;
  const std::lock_guard lock(device_copies().mutex);
  void* address = nullptr;
  each_overlapping(tensor, [&](const std::shared_ptr<Copy>& copy) {
    if (!copy->memory && copy->queue->ordinal() == queue.ordinal())
      address = copy->address_of(tensor.data_);
    return false;
  });
  return is_aligned(address) ? address : nullptr;
}

}  // namespace onnxgrad
