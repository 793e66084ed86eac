// Parallel loops on a persistent pool of threads, with work stealing.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace onnxgrad {

using TaskFunction = void (*)(const void* context, int64_t task, int worker);
void run_tasks(int64_t tasks, int workers, TaskFunction function, const void* context);

/// Calls `work(task, worker)` for each task, with `worker < workers` and denormals flushed. Each
/// worker starts on its own contiguous range of tasks, and then steals from the others' ranges.
template <class Work>
void parallel_for(int64_t tasks, int workers, const Work& work) {
  const TaskFunction call = [](const void* context, int64_t task, int worker) {
    (*static_cast<const Work*>(context))(task, worker);
  };
  run_tasks(tasks, workers, call, &work);
}

/// A parallel loop on temporary threads, for work that may throw, or that runs while a training
/// step occupies the pool. It uses at most `most_threads`, and no more than the thread setting and
/// the currently usable cores allow. The first exception ends the loop, and is rethrown here.
void run_without_pool(int64_t tasks, int64_t most_threads,
                      const std::function<void(int64_t)>& work);

/// Divides the default number of threads by that many processes.
void share_cores(int processes);

/// Returns 1 for work so short that it would finish before another thread could join in.
inline int workers_for(double cycles, int workers) { return cycles < 12000 ? 1 : workers; }

}  // namespace onnxgrad
