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

/// On threads that end with it. The pool would settle on cores that the program may yet give up.
void run_without_pool(int64_t tasks, int64_t most_threads,
                      const std::function<void(int64_t)>& work);

/// Is equal for processes that run on the same cores of the same machine.
std::string name_of_cores();
/// Divides the default number of threads by that many processes.
void share_cores(int processes);

/// One worker for work that is over before another could join in.
inline int workers_for(double cycles, int workers) { return cycles < 12000 ? 1 : workers; }

}  // namespace onnxgrad
