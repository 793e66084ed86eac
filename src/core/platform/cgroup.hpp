// The limits that Linux's control groups put on this process.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace onnxgrad {

/// The tightest CPU quota of the process's cgroup and its ancestors, rounded up to whole cores.
/// `root` is where /proc and /sys are found.
std::optional<int64_t> quota_cores(const std::filesystem::path& root = "/");
/// The fewest bytes that any of those groups has left under its limit. Cached files count as free.
std::optional<int64_t> memory_left_in_cgroup(const std::filesystem::path& root = "/");

}  // namespace onnxgrad
