// The Linux implementation.
#include "core/platform/process.hpp"

#include <fnmatch.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

namespace onnxgrad {
namespace {

volatile std::sig_atomic_t interrupted = 0;

}  // namespace

int process_id() { return getpid(); }

size_t peak_resident_bytes() {
  // Unlike getrusage, this does not count what the parent held when it forked.
  std::ifstream status("/proc/self/status");
  size_t kib = 0;
  for (std::string word; status >> word;) {
    if (word == "VmHWM:" && status >> kib) break;
  }
  return kib << 10;
}

bool request_amx() {
#if defined(__x86_64__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

void catch_interrupts() {
  for (const int kind : {SIGINT, SIGTERM, SIGHUP}) {
    if (kind == SIGHUP && std::signal(kind, SIG_IGN) == SIG_IGN) continue;  // Under nohup.
    std::signal(kind, [](int number) {
      interrupted = 1;
      std::signal(number, SIG_DFL);
    });
  }
  std::signal(SIGXFSZ, SIG_IGN);
}

bool was_interrupted() { return interrupted != 0; }

void survive_closed_pipes() { std::signal(SIGPIPE, SIG_IGN); }

bool is_stderr_a_terminal() { return isatty(STDERR_FILENO) == 1; }

size_t terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

bool matches_glob(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

}  // namespace onnxgrad
