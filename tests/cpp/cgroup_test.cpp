// CPU quotas and memory limits, in made-up trees of /proc and /sys.
#include "core/platform/cgroup.hpp"

#include <gtest/gtest.h>

#include <fstream>
#include <map>

#include "core/platform/process.hpp"

namespace onnxgrad::testing {
namespace {

std::optional<int64_t> found_under(const std::map<std::string, std::string>& files,
                                   decltype(quota_cores) find = quota_cores) {
  const auto root =
      std::filesystem::temp_directory_path() / ("cgroups" + std::to_string(process_id()));
  for (const auto& [name, text] : files) {
    create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }
  const std::optional<int64_t> found = find(root);
  remove_all(root);
  return found;
}

TEST(Cgroup, TheTightestQuotaOnTheWayToTheRootCounts) {
  EXPECT_EQ(found_under({{"proc/self/cgroup", "0::/jobs/one/task\n"},
                         {"sys/fs/cgroup/jobs/cpu.max", "800000 100000"},
                         {"sys/fs/cgroup/jobs/one/cpu.max", "250000 100000"},
                         {"sys/fs/cgroup/jobs/one/task/cpu.max", "max 100000"}}),
            3);
  EXPECT_EQ(found_under({{"proc/self/cgroup", "5:cpuset:/other\n3:cpu,cpuacct:/job\n"},
                         {"sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "200000"},
                         {"sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000"}}),
            2);
  EXPECT_EQ(found_under({{"proc/self/cgroup", "0::/\n"}}), std::nullopt);
}

TEST(Cgroup, CachedFilesCountAsFreeMemory) {
  EXPECT_EQ(found_under(
                {{"proc/self/cgroup", "0::/jobs/one\n"},
                 {"sys/fs/cgroup/jobs/memory.max", "9000"},
                 {"sys/fs/cgroup/jobs/memory.current", "8000"},
                 {"sys/fs/cgroup/jobs/memory.stat", "file 900\ninactive_file 200\nactive_file 30"},
                 {"sys/fs/cgroup/jobs/one/memory.max", "5000"},
                 {"sys/fs/cgroup/jobs/one/memory.current", "1000"}},
                memory_left_in_cgroup),
            1230);
  EXPECT_EQ(found_under({{"proc/self/cgroup", "4:memory:/job\n"},
                         {"sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712"},
                         {"sys/fs/cgroup/memory/job/memory.limit_in_bytes", "5000"},
                         {"sys/fs/cgroup/memory/job/memory.usage_in_bytes", "4000"},
                         {"sys/fs/cgroup/memory/job/memory.stat", "total_inactive_file 500"}},
                        memory_left_in_cgroup),
            1500);
  EXPECT_EQ(found_under({{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/memory.max", "max"}},
                        memory_left_in_cgroup),
            std::nullopt);
}

}  // namespace
}  // namespace onnxgrad::testing
