// Dependency analysis for CUDA graphs: which queued pieces of GPU work may run concurrently, or
// share one launch.
#pragma once

#include <variant>

#include "cuda/functions.hpp"

namespace onnxgrad::cuda {

struct Access {
  const void* start;
  int64_t bytes;
  bool writes;
};

/// A launch of a generated kernel, which can do up to `most_jobs` of them at once.
struct Job {
  Gpu* gpu;
  const Function* function;
  Grid grid;
  size_t most_jobs;
  std::vector<int64_t> words{};
};

/// Orders tasks by their hazards on byte ranges: read after write, write after read, and write
/// after write.
class TaskList {
 public:
  void add(std::function<void()> queue, std::vector<Access> accesses);
  void add(Job job, std::vector<Access> accesses);
  /// Returns the tasks with their dependencies, less redundant edges, and leaves the list empty. At
  /// most `lanes` tasks can run at once. If it `joins`, a job waits for others of its kind, until
  /// something needs it.
  std::vector<Task> take(int lanes, bool joins);

 private:
  std::vector<std::variant<std::function<void()>, Job>> work_;
  std::vector<std::vector<Access>> accesses_;
};

}  // namespace onnxgrad::cuda
