// What the environment says about the process.
#include "core/platform/process.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>

namespace onnxgrad {
namespace {

int count_in_environment(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* text = std::getenv(name))
      return static_cast<int>(std::clamp(std::strtol(text, nullptr, 10), 1L, 1L << 20));
  }
  return 1;
}

}  // namespace

std::optional<int64_t> number_after(std::string_view key, const std::filesystem::path& file) {
  std::ifstream list(file);
  int64_t number = 0;
  for (std::string word; list >> word;) {
    if (word == key && list >> number) return number;
  }
  return std::nullopt;
}

void print_to_stderr(std::string_view text) noexcept try {
  fmt::print(stderr, "{}", text);
} catch (const std::exception&) {
  // There is nowhere to report it.
}

// The variables are those of Open MPI, of MPICH and Intel MPI, and of Slurm.
int launched_in_all() {
  return count_in_environment({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"});
}

int launched_here() {
  return count_in_environment(
      {"OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE"});
}

}  // namespace onnxgrad
