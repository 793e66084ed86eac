// Running tasks on a persistent pool of threads.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace onnxgrad {

using TaskFunction = void (*)(const void* context, int64_t task, int worker);
void run_tasks(int64_t tasks, int workers, TaskFunction function, const void* context);

/// Calls `work(task, worker)` for each task, with `worker < workers` and denormals flushed. Each
/// worker starts on its own run of tasks, and then helps the others.
template <class Work>
void parallel_for(int64_t tasks, int workers, const Work& work) {
  const TaskFunction call = [](const void* context, int64_t task, int worker) {
    (*static_cast<const Work*>(context))(task, worker);
  };
  run_tasks(tasks, workers, call, &work);
}

/// The same on threads that end with the call, for work that may throw, or that runs while a
/// training step has the pool. It uses at most `most_threads`, and no more than `get_threads` would
/// give now. The first exception ends it, and is thrown again here.
void run_without_pool(int64_t tasks, int64_t most_threads,
                      const std::function<void(int64_t)>& work);

/// Divides the default number of threads by that many processes.
void share_cores(int processes);

/// One worker for work that is over before another could join in.
inline int workers_for(double cycles, int workers) { return cycles < 12000 ? 1 : workers; }

}  // namespace onnxgrad
