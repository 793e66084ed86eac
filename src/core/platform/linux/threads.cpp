// Affinity comes from the scheduler, and quotas from cgroups.
#include "core/platform/threads.hpp"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <csignal>
#include <thread>

#include "core/platform/cgroup.hpp"

namespace onnxgrad {

int usable_cores() {
  auto cores = static_cast<int>(std::thread::hardware_concurrency());
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
  return static_cast<int>(std::clamp<int64_t>(cores, 1, quota_cores().value_or(INT_MAX)));
}

int current_core() { return sched_getcpu(); }

void move_away(int core, int distance) {
  cpu_set_t allowed;
  if (core != current_core() || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  while (distance > 0) {
    core = (core + 1) % CPU_SETSIZE;
    if (CPU_ISSET(core, &allowed)) --distance;
  }
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(core, &one);
  sched_setaffinity(0, sizeof one, &one);
  sched_setaffinity(0, sizeof allowed, &allowed);
}

void start_threads(const std::function<void()>& start) {
  sigset_t all;
  sigset_t previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  try {
    start();
  } catch (const std::system_error&) {
    // The threads that exist do all the work.
  }
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
}

std::string name_of_cores() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof allowed, &allowed);
  return host.data() + std::string(reinterpret_cast<const char*>(&allowed), sizeof allowed);
}

void keep_for_thread(std::shared_ptr<void> object) {
  thread_local std::vector<std::shared_ptr<void>> kept;
  kept.push_back(std::move(object));
}

void in_forked_child(void (*action)()) { pthread_atfork(nullptr, nullptr, action); }

}  // namespace onnxgrad
