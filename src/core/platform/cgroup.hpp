// The limits that Linux's control groups put on this process.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace onnxgrad {

/// The cores that the tightest CPU quota pays for, among the process's own cgroup and those above
/// it. `root` is where /proc and /sys are found.
std::optional<int64_t> quota_cores(const std::filesystem::path& root = "/");

}  // namespace onnxgrad
