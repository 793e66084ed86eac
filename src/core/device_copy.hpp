// Copies of tensors in a GPU's memory.
//
// A tensor's home is always on the host. Its mirror may be newer, and any access to the tensor's
// elements then first brings them back. So no code above the runtime knows where they are.
#pragma once

#include "onnxgrad/tensor.hpp"

namespace onnxgrad {

/// Work for one GPU, which is done in order.
class Queue {
 public:
  virtual ~Queue() = default;
  /// Which GPU.
  virtual int ordinal() const = 0;
  /// Aligned to 256 bytes. Freeing it waits for work that uses it.
  virtual std::shared_ptr<void> allocate(size_t bytes) = 0;
  // These three return when all that is queued is done.
  virtual void upload(void* target, const void* source, size_t bytes) = 0;
  virtual void download(void* target, const void* source, size_t bytes) = 0;
  virtual void wait() = 0;
};

/// What a GPU's kernels may assume of a tensor's first element.
constexpr size_t kDeviceAlignment = 16;

/// A hold on a tensor's mirror. Tensors that lie within one another share one.
class DeviceCopy {
 public:
  /// Tensors that may be written, and that overlap, must not be in use at once.
  DeviceCopy(Tensor tensor, bool may_be_written);

  /// Brings the mirror up to date, and returns the address of the first element.
  void* on(const std::shared_ptr<Queue>& queue, bool will_write);

  /// The host's address, for comparing only.
  static const void* identity_of(const Tensor& tensor) { return tensor.data_; }
  /// Precedes the host's use of the elements.
  static void bring_home(const Tensor& tensor, bool will_write);
  /// Frees the mirrors that nothing holds or needs.
  static void sweep();

  /// A tensor whose elements are now those at `address` on the queue's GPU, which `owner` keeps.
  static Tensor borrow(DType dtype, const Shape& shape, const Strides& strides, void* address,
                       std::shared_ptr<const void> owner, const std::shared_ptr<Queue>& queue);
  /// That address, if the GPU can still use it as it is. Else null.
  static void* borrowed(const Tensor& tensor, const Queue& queue);

  struct Copy;

 private:
  void attach(const std::shared_ptr<Queue>& queue);

  Tensor tensor_;
  bool may_be_written_;
  std::shared_ptr<Copy> copy_;
};

}  // namespace onnxgrad
