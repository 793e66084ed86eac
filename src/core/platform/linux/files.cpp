// Files, through POSIX.
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "core/platform/system_calls.hpp"

namespace onnxgrad {
namespace {

/// Maps a new scratch file: of zeros, or else in place of the `bytes` at `replaced`.
char* map_scratch(size_t bytes, char* replaced) {
  std::string name = os::scratch_folder() + "/onnxgrad-XXXXXX";
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor < 0) return nullptr;
  unlink(name.c_str());
  int cause = posix_fallocate(descriptor, 0, static_cast<off_t>(bytes));
  for (size_t done = 0; cause == 0 && replaced != nullptr && done < bytes;) {
    const ssize_t count = write(descriptor, replaced + done, bytes - done);
    if (count < 0 && errno != EINTR) cause = errno;
    done += std::max<ssize_t>(count, 0);
  }
  void* start = MAP_FAILED;
  if (cause == 0) {
    start = mmap(replaced, bytes, PROT_READ | PROT_WRITE,
                 MAP_SHARED | (replaced != nullptr ? MAP_FIXED : 0), descriptor, 0);
    cause = errno;
  }
  close(descriptor);
  errno = cause;
  return start == MAP_FAILED ? nullptr : static_cast<char*>(start);
}

}  // namespace

std::FILE* open_stream(const std::filesystem::path& path) {
  return std::fopen(path.c_str(), "rbe");
}

void move_to_scratch_file(std::span<char> pages) {
  if (map_scratch(pages.size(), pages.data()) == nullptr) fail_for_scratch(pages.size());
  madvise(pages.data(), pages.size(), MADV_HUGEPAGE);
}

std::string scratch_place() { return "files in " + os::scratch_folder(); }

int os::open_for_reading(const std::filesystem::path& path) {
  return open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
}

void os::close_descriptor(int descriptor) { close(descriptor); }

std::optional<FileVersion> os::version_of(int descriptor) {
  struct stat status {};
  if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  constexpr uint64_t kNanoseconds = 1'000'000'000;
  return FileVersion{{status.st_dev, status.st_ino},
                     static_cast<size_t>(status.st_size),
                     status.st_mtim.tv_sec * kNanoseconds + status.st_mtim.tv_nsec};
}

int64_t os::read_at(int descriptor, size_t offset, Bytes target) {
  return pread(descriptor, target.data(), target.size(), static_cast<off_t>(offset));
}

const char* os::map_file(int descriptor, size_t bytes) {
  const void* start = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, descriptor, 0);
  return start == MAP_FAILED ? nullptr : static_cast<const char*>(start);
}

char* os::map_scratch_file(size_t bytes) { return map_scratch(bytes, nullptr); }

void os::unmap_file(std::string_view mapping) {
  munmap(const_cast<char*>(mapping.data()), mapping.size());
}

std::string os::scratch_folder() {
  const char* chosen = std::getenv("TMPDIR");
  if (chosen == nullptr || *chosen == '\0') return "/var/tmp";
  struct statfs system {};
  return statfs(chosen, &system) == 0 && system.f_type == TMPFS_MAGIC ? "/var/tmp" : chosen;
}

std::FILE* os::open_for_writing(const std::filesystem::path& path) {
  return std::fopen(path.c_str(), "wbe");
}

bool os::sync_file(const std::filesystem::path& path) {
  const int descriptor = open_for_reading(path);
  if (descriptor < 0) return false;
  const bool is_synced = fsync(descriptor) == 0;
  close(descriptor);
  return is_synced;
}

bool os::replace_file(const std::filesystem::path& source, const std::filesystem::path& target) {
  if (std::rename(source.c_str(), target.c_str()) != 0) return false;
  sync_file(target.has_parent_path() ? target.parent_path() : ".");  // Not every file system can.
  return true;
}

bool os::is_running(int process) { return kill(process, 0) == 0 || errno != ESRCH; }

}  // namespace onnxgrad
