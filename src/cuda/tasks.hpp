// Work for the GPU, and which parts of it may run side by side.
#pragma once

#include "cuda/gpu.hpp"

namespace onnxgrad::cuda {

struct Access {
  const void* start;
  int64_t bytes;
  bool writes;
};

/// A task follows the earlier ones that write what it uses, or use what it writes.
class TaskList {
 public:
  void add(std::function<void()> queue, std::vector<Access> accesses);
  /// Leaves the list empty. No more than `lanes` of the tasks can run at once, and none names a
  /// task that it follows anyway.
  std::vector<Task> take(int lanes);

 private:
  std::vector<Task> tasks_;
  std::vector<std::vector<Access>> accesses_;
};

}  // namespace onnxgrad::cuda
