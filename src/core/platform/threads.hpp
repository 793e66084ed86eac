// What the thread pool needs of the operating system: cores, affinity, signals and forks.
#pragma once

#include <functional>
#include <memory>
#include <string>

namespace onnxgrad {

/// The number of cores that the process's affinity and cgroup CPU quotas allow. It is at least 1.
int usable_cores();
/// A key that is equal for processes on the same machine with the same CPU affinity.
std::string name_of_cores();

/// The core that the calling thread is running on.
int current_core();
/// A thread that starts or wakes can share its waker's core for a long time. If the calling thread
/// is on `core`, this moves it `distance` cores on, and then lets the scheduler move it again.
void move_away(int core, int distance);

/// Calls `start` with all signals blocked, so that the threads which it makes leave signals to the
/// program's own. If the system has no more threads to give, those that exist do all the work.
void start_threads(const std::function<void()>& start);

/// Keeps `object` until the calling thread ends.
void keep_for_thread(std::shared_ptr<void> object);

/// The calling thread's own result of the lambda `make`. It stands for a `thread_local` that has a
/// destructor, which MinGW would run on memory that it has freed.
template <class Make>
auto& per_thread(const Make& make) {
  thread_local decltype(make())* own = nullptr;
  if (own == nullptr) {
    const auto made = std::make_shared<decltype(make())>(make());
    keep_for_thread(made);
    own = made.get();
  }
  return *own;
}

/// Registers `action` to run in the child after each fork.
void in_forked_child(void (*action)());

}  // namespace onnxgrad
