// Copies of tensors in a GPU's memory, kept coherent lazily.
//
// Every tensor has host memory. Its device copy may be newer, in which case any access to the
// tensor's elements first downloads them. So no code above the runtime needs to know of devices.
#pragma once

#include "onnxgrad/tensor.hpp"

namespace onnxgrad {

/// An in-order queue of work for one GPU, like a CUDA stream.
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

/// A handle that keeps a tensor's device copy alive. Tensors that lie within one another share one.
class DeviceCopy {
 public:
  /// Tensors that may be written, and that overlap, must not be in use at once.
  DeviceCopy(Tensor tensor, bool may_be_written);

  /// Brings the device copy up to date, and returns the device address of the first element.
  void* on(const std::shared_ptr<Queue>& queue, bool will_write);

  /// The host's address, for comparing only.
  static const void* identity_of(const Tensor& tensor) { return tensor.data_; }
  /// Downloads the elements if the GPU's are newer. It must precede any access by the host.
  static void bring_home(const Tensor& tensor, bool will_write);
  /// Frees the device copies that have no handle, unless they hold a live tensor's newest data.
  static void sweep();

  /// Wraps existing memory at `address` on the queue's GPU as a tensor. `owner` keeps it alive.
  static Tensor borrow(DType dtype, const Shape& shape, const Strides& strides, void* address,
                       std::shared_ptr<const void> owner, const std::shared_ptr<Queue>& queue);
  /// The device address of a tensor from `borrow`, if the GPU can still use it as is. Otherwise
  /// null.
  static void* borrowed(const Tensor& tensor, const Queue& queue);

  struct Copy;

 private:
  void attach(const std::shared_ptr<Queue>& queue);

  Tensor tensor_;
  bool may_be_written_;
  std::shared_ptr<Copy> copy_;
};

}  // namespace onnxgrad
