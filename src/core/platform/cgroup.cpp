// /proc/self/cgroup has a line "ID:CONTROLLERS:PATH" for each hierarchy. Version 2 has one
// hierarchy, with no controllers named.
#include "core/platform/cgroup.hpp"

#include <fstream>

#include "core/shape.hpp"
#include "core/text.hpp"

namespace onnxgrad {

std::optional<int64_t> quota_cores(const std::filesystem::path& root) {
  std::optional<int64_t> cores;
  const auto read_quota = [&](const std::filesystem::path& group) {
    int64_t quota = 0, period = 0;
    if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
      std::ifstream(group / "cpu.cfs_quota_us") >> quota;
      std::ifstream(group / "cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0)
      cores = std::min(cores.value_or(INT64_MAX), ceil_div(quota, period));
  };
  std::ifstream hierarchies(root / "proc/self/cgroup");
  for (std::string line; std::getline(hierarchies, line);) {
    take_until(line, ':');
    const std::string controllers = take_until(line, ':');
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos)
      continue;
    std::filesystem::path group = root / "sys/fs/cgroup" / (controllers.empty() ? "" : "cpu");
    read_quota(group);
    for (const auto& part : std::filesystem::path(line).relative_path()) read_quota(group /= part);
  }
  return cores;
}

}  // namespace onnxgrad
