// What the thread pool needs of the operating system: cores, affinity, signals and forks.
#pragma once

#include <functional>
#include <string>

namespace onnxgrad {

/// Those that the process's affinity and the CPU quotas of its cgroups allow. It is at least 1.
int usable_cores();
/// Is equal for processes that may run on the same cores of the same machine.
std::string name_of_cores();

/// The one that the calling thread is on.
int current_core();
/// A thread that starts or wakes can share its waker's core for a long time. If the calling thread
/// is on `core`, this moves it `distance` cores on, and then lets the scheduler move it again.
void move_away(int core, int distance);

/// Calls `start` with all signals blocked, so that the threads which it makes leave signals to the
/// program's own. If the system has no more threads to give, those that exist do all the work.
void start_threads(const std::function<void()>& start);

/// Has `action` called in the child after each fork.
void in_forked_child(void (*action)());

}  // namespace onnxgrad
