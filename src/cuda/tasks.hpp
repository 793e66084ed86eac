// Dependency analysis for CUDA graphs: which queued pieces of GPU work may run concurrently.
#pragma once

#include "cuda/gpu.hpp"

namespace onnxgrad::cuda {

struct Access {
  const void* start;
  int64_t bytes;
  bool writes;
};

/// Orders tasks by their hazards on byte ranges: read after write, write after read, and write
/// after write.
class TaskList {
 public:
  void add(std::function<void()> queue, std::vector<Access> accesses);
  /// Returns the tasks with their dependencies, less redundant edges, and leaves the list empty. At
  /// most `lanes` tasks can run at once, so 1 gives the order in which they were added.
  std::vector<Task> take(int lanes);

 private:
  std::vector<Task> tasks_;
  std::vector<std::vector<Access>> accesses_;
};

}  // namespace onnxgrad::cuda
