// The Linux implementation.
#include "core/platform/process.hpp"

#include <fnmatch.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>

namespace onnxgrad {
namespace {

volatile std::sig_atomic_t interrupted = 0;

int count_in_environment(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* text = std::getenv(name))
      return static_cast<int>(std::clamp(std::strtol(text, nullptr, 10), 1L, 1L << 20));
  }
  return 1;
}

}  // namespace

int process_id() { return getpid(); }

size_t peak_resident_bytes() {
  // Unlike getrusage, this does not count what the parent held when it forked.
  return number_after("VmHWM:", "/proc/self/status").value_or(0) << 10;
}

std::optional<int64_t> number_after(std::string_view key, const std::filesystem::path& file) {
  std::ifstream list(file);
  int64_t number = 0;
  for (std::string word; list >> word;) {
    if (word == key && list >> number) return number;
  }
  return std::nullopt;
}

// The variables are those of Open MPI, of MPICH and Intel MPI, and of Slurm.
int launched_in_all() {
  return count_in_environment({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"});
}

int launched_here() {
  return count_in_environment(
      {"OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE"});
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
