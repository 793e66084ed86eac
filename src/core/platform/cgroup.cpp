// /proc/self/cgroup has a line "ID:CONTROLLERS:PATH" for each hierarchy. Version 2 has one
// hierarchy, with no controllers named.
#include "core/platform/cgroup.hpp"

#include <fstream>

#include "core/platform/process.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"

namespace onnxgrad {
namespace {

/// The folders of the process's group for `controller`, and of its ancestors.
std::vector<std::filesystem::path> groups_for(const std::string& controller,
                                              const std::filesystem::path& root) {
  std::vector<std::filesystem::path> groups;
  std::ifstream hierarchies(root / "proc/self/cgroup");
  for (std::string line; std::getline(hierarchies, line);) {
    take_until(line, ':');
    const std::string controllers = take_until(line, ':');
    if (!controllers.empty() &&
        ("," + controllers + ",").find("," + controller + ",") == std::string::npos)
      continue;
    groups.push_back(root / "sys/fs/cgroup" / (controllers.empty() ? "" : controller));
    for (const auto& part : std::filesystem::path(line).relative_path())
      groups.push_back(groups.back() / part);
  }
  return groups;
}

}  // namespace

std::optional<int64_t> quota_cores(const std::filesystem::path& root) {
  std::optional<int64_t> cores;
  for (const std::filesystem::path& group : groups_for("cpu", root)) {
    int64_t quota = 0, period = 0;
    if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
      std::ifstream(group / "cpu.cfs_quota_us") >> quota;
      std::ifstream(group / "cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0)
      cores = std::min(cores.value_or(INT64_MAX), ceil_div(quota, period));
  }
  return cores;
}

std::optional<int64_t> memory_left_in_cgroup(const std::filesystem::path& root) {
  struct Names {
    const char *limit, *usage, *active, *inactive;
  };
  constexpr std::array kVersions{
      Names{"memory.max", "memory.current", "active_file", "inactive_file"},
      Names{"memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file",
            "total_inactive_file"}};
  constexpr int64_t kNoLimit = int64_t{1} << 60;  // Version 1 has no word for it.
  std::optional<int64_t> left;
  for (const std::filesystem::path& group : groups_for("memory", root)) {
    for (const Names& names : kVersions) {
      int64_t limit = 0, used = 0;
      if (!(std::ifstream(group / names.limit) >> limit) || limit > kNoLimit) continue;
      std::ifstream(group / names.usage) >> used;
      for (const char* cached : {names.active, names.inactive})
        used -= number_after(cached, group / "memory.stat").value_or(0);
      left = std::clamp<int64_t>(limit - used, 0, std::min(left.value_or(limit), limit));
    }
  }
  return left;
}

}  // namespace onnxgrad
