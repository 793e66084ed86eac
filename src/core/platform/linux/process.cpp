// Signals and the terminal, through POSIX.
#include "core/platform/process.hpp"

#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>

namespace onnxgrad {
namespace {

volatile std::sig_atomic_t interrupted = 0;

}  // namespace

int process_id() { return getpid(); }

std::tm local_time() {
  const std::time_t seconds = std::time(nullptr);
  std::tm now{};
  localtime_r(&seconds, &now);
  return now;
}

std::vector<std::string> start_command(int count, char** words) { return {words, words + count}; }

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

}  // namespace onnxgrad
