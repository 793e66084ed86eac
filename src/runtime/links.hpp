// The GPU-to-GPU collectives that data-parallel replicas need. NCCL provides them.
#pragma once

#include "core/device_copy.hpp"

namespace onnxgrad {

/// Each call starts a collective in the GPUs' memories, which follows the work queued so far. All
/// replicas start the same ones, in the same order.
class Links {
 public:
  virtual ~Links() = default;
  /// An in-place all-reduce. All replicas get the same bits.
  virtual void start_sum(void* memory, DType dtype, int64_t count) = 0;
  virtual void start_broadcast(void* memory, size_t bytes, int root) = 0;
  virtual bool is_done() = 0;

  std::shared_ptr<Queue> queue;
};

}  // namespace onnxgrad
