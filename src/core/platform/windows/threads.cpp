// A process uses the cores of one processor group, which has at most 64.
#include "core/platform/threads.hpp"

#include <cxxabi.h>

#include <algorithm>
#include <bit>
#include <system_error>

#include "core/platform/windows/win32.hpp"

namespace onnxgrad {
namespace {

DWORD_PTR allowed_cores() {
  DWORD_PTR of_process = 0, of_system = 0;
  GetProcessAffinityMask(GetCurrentProcess(), &of_process, &of_system);
  return of_process;
}

}  // namespace

int usable_cores() { return std::max(std::popcount(allowed_cores()), 1); }

std::string name_of_cores() { return std::to_string(allowed_cores()); }

int current_core() { return static_cast<int>(GetCurrentProcessorNumber()); }

void move_away(int core, int distance) {
  const DWORD_PTR allowed = core == current_core() ? allowed_cores() : 0;
  if (allowed == 0) return;
  while (distance > 0) {
    core = (core + 1) % 64;
    if ((allowed >> core & 1) != 0) --distance;
  }
  SetThreadAffinityMask(GetCurrentThread(), DWORD_PTR{1} << core);
  SetThreadAffinityMask(GetCurrentThread(), allowed);
}

void start_threads(const std::function<void()>& start) {
  try {
    start();
  } catch (const std::system_error&) {
    // The threads that exist do all the work.
  }
}

void keep_for_thread(std::shared_ptr<void> object) {
  abi::__cxa_thread_atexit([](void* kept) { delete static_cast<std::shared_ptr<void>*>(kept); },
                           new std::shared_ptr(std::move(object)), nullptr);
}

void in_forked_child(void (* /*action*/)()) {}

}  // namespace onnxgrad
