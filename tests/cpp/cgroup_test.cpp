// CPU quotas, in made-up trees of /proc and /sys.
#include "core/platform/cgroup.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <map>

namespace onnxgrad::testing {
namespace {

std::optional<int64_t> cores_under(const std::map<std::string, std::string>& files) {
  const auto root = std::filesystem::temp_directory_path() / ("cgroups" + std::to_string(getpid()));
  for (const auto& [name, text] : files) {
    create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }
  const std::optional<int64_t> cores = quota_cores(root);
  remove_all(root);
  return cores;
}

TEST(Cgroup, TheTightestQuotaOnTheWayToTheRootCounts) {
  EXPECT_EQ(cores_under({{"proc/self/cgroup", "0::/jobs/one/task\n"},
                         {"sys/fs/cgroup/jobs/cpu.max", "800000 100000"},
                         {"sys/fs/cgroup/jobs/one/cpu.max", "250000 100000"},
                         {"sys/fs/cgroup/jobs/one/task/cpu.max", "max 100000"}}),
            3);
  EXPECT_EQ(cores_under({{"proc/self/cgroup", "5:cpuset:/other\n3:cpu,cpuacct:/job\n"},
                         {"sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "200000"},
                         {"sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000"}}),
            2);
  EXPECT_EQ(cores_under({{"proc/self/cgroup", "0::/\n"}}), std::nullopt);
}

}  // namespace
}  // namespace onnxgrad::testing
