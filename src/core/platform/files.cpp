// Files, through POSIX.
#include "core/platform/files.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstring>

#include "core/fail.hpp"

namespace onnxgrad {
namespace {

std::filesystem::path folder_of(const std::filesystem::path& file) {
  return file.has_parent_path() ? file.parent_path() : ".";
}

[[noreturn]] void fail_as_changed() { fail("the file was changed while it was in use"); }

bool differs(const struct stat& status, size_t size, const timespec& written) {
  return static_cast<size_t>(status.st_size) != size || status.st_mtim.tv_sec != written.tv_sec ||
         status.st_mtim.tv_nsec != written.tv_nsec;
}

/// Maps a new scratch file: of zeros, or else in place of the `bytes` at `replaced`.
char* map_scratch_file(size_t bytes, char* replaced) {
  std::string name = scratch_folder() + "/onnxgrad-XXXXXX";
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  int cause = errno;
  void* start = MAP_FAILED;
  if (descriptor >= 0) {
    unlink(name.c_str());
    cause = posix_fallocate(descriptor, 0, static_cast<off_t>(bytes));
    for (size_t done = 0; cause == 0 && replaced != nullptr && done < bytes;) {
      const ssize_t count = write(descriptor, replaced + done, bytes - done);
      if (count < 0 && errno != EINTR) cause = errno;
      done += std::max<ssize_t>(count, 0);
    }
    if (cause == 0) {
      start = mmap(replaced, bytes, PROT_READ | PROT_WRITE,
                   MAP_SHARED | (replaced != nullptr ? MAP_FIXED : 0), descriptor, 0);
      cause = errno;
    }
    close(descriptor);
  }
  if (start == MAP_FAILED) {
    fail("cannot keep {} MiB in {}: {}. TMPDIR chooses another folder", bytes >> 20,
         scratch_folder(), std::strerror(cause));
  }
  return static_cast<char*>(start);
}

}  // namespace

bool is_same_file(const std::filesystem::path& a, const std::filesystem::path& b) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  return !a.empty() && !b.empty() &&
         (fs::equivalent(a, b, ignored) ||
          fs::weakly_canonical(fs::absolute(a, ignored), ignored) ==
              fs::weakly_canonical(fs::absolute(b, ignored), ignored));
}

std::filesystem::path free_name_like(const std::filesystem::path& path) {
  std::filesystem::path name = path;
  std::error_code ignored;
  for (int number = 1; exists(symlink_status(name, ignored)); ++number) {
    name.replace_filename(
        fmt::format("{}.{}{}", path.stem().string(), number, path.extension().string()));
  }
  return name;
}

InputFile::InputFile(const std::filesystem::path& path)
    : name_(path.string()), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) fail("cannot open the file: {}", std::strerror(errno));
  struct stat status {};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    fail("it is {}", S_ISDIR(status.st_mode) ? "a folder, not a file" : "not a file");
  }
  size_ = status.st_size;
  written_ = status.st_mtim;
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::read(size_t offset, std::span<char> target) const {
  while (!target.empty()) {
    const ssize_t count =
        pread(descriptor_, target.data(), target.size(), static_cast<off_t>(offset));
    if (count == 0) fail_as_changed();
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail("cannot read the file: {}", std::strerror(errno));
    offset += count;
    target = target.subspan(count);
  }
}

std::string InputFile::read_all() const {
  std::string bytes(size_, '\0');
  read(0, bytes);
  check_unchanged();
  return bytes;
}

void InputFile::check_unchanged() const {
  struct stat status {};
  if (fstat(descriptor_, &status) != 0 || differs(status, size_, written_)) fail_as_changed();
}

std::string scratch_folder() {
  const char* chosen = std::getenv("TMPDIR");
  if (chosen == nullptr || *chosen == '\0') return "/var/tmp";
  struct statfs system {};
  return statfs(chosen, &system) == 0 && system.f_type == TMPFS_MAGIC ? "/var/tmp" : chosen;
}

void move_to_scratch_file(std::span<char> pages) {
  madvise(map_scratch_file(pages.size(), pages.data()), pages.size(), MADV_HUGEPAGE);
}

MappedFile::MappedFile(const std::filesystem::path& path) {
  const InputFile file(path);
  if (file.size() == 0) return;
  struct stat status {};
  fstat(file.descriptor(), &status);
  std::error_code ignored;
  path_ = absolute(path, ignored);
  device_and_inode_ = {status.st_dev, status.st_ino};
  written_ = status.st_mtim;
  const void* start = mmap(nullptr, file.size(), PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (start == MAP_FAILED) fail("cannot read the file: {}", std::strerror(errno));
  bytes_ = {static_cast<const char*>(start), file.size()};
}

MappedFile::MappedFile(size_t bytes) : bytes_(map_scratch_file(bytes, nullptr), bytes) {}

void MappedFile::check_unchanged() const {
  if (struct stat status{};
      stat(path_.c_str(), &status) == 0 &&
      device_and_inode_ == decltype(device_and_inode_){status.st_dev, status.st_ino} &&
      differs(status, bytes_.size(), written_))
    within(path_.string(), fail_as_changed);
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

void MappedFile::release_pages() const {
  if (!bytes_.empty()) madvise(const_cast<char*>(bytes_.data()), bytes_.size(), MADV_DONTNEED);
}

AtomicFile::AtomicFile(std::filesystem::path target, Link link) : target_(std::move(target)) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  const fs::file_status existing = fs::status(target_, ignored);
  if (fs::exists(existing)) {
    if (!fs::is_regular_file(existing)) {
      fail("{}: cannot write the file: something that is not a file has that name",
           target_.string());
    }
    if (link == Link::ItsTarget && fs::is_symlink(target_, ignored))
      target_ = fs::canonical(target_, ignored);
  }
  static std::atomic<int> counter = 0;
  temporary_ = fmt::format("{}.{}-{}.tmp", target_.string(), getpid(), counter++);
  file_ = std::fopen(temporary_.c_str(), "wbe");
  if (file_ == nullptr) fail_with_errno();
  if (fs::exists(existing)) fs::permissions(temporary_, existing.permissions(), ignored);
}

AtomicFile::~AtomicFile() {
  std::fclose(file_);
  unlink(temporary_.c_str());
}

void AtomicFile::write(std::string_view bytes) {
  if (!bytes.empty() && std::fwrite(bytes.data(), 1, bytes.size(), file_) != bytes.size()) {
    fail_with_errno();
  }
}

void AtomicFile::sync() {
  if (std::fflush(file_) != 0) fail_with_errno();
  // Reopen it by name, since a writer that used `temporary_path` may have replaced the file.
  if (const InputFile written(temporary_); fsync(written.descriptor()) != 0) fail_with_errno();
}

void AtomicFile::commit() {
  sync();
  if (std::rename(temporary_.c_str(), target_.c_str()) != 0) fail_with_errno();
  // Sync the folder, so that the rename is durable too. Not every file system supports that.
  if (const int folder = open(folder_of(target_).c_str(), O_RDONLY | O_CLOEXEC); folder >= 0) {
    fsync(folder);
    close(folder);
  }
}

void AtomicFile::remove_abandoned() const {
  const std::string prefix = target_.filename().string() + ".";
  std::error_code ignored;
  for (std::filesystem::directory_iterator entry(folder_of(target_), ignored), end; entry != end;
       entry.increment(ignored)) {
    const std::string name = entry->path().filename().string();
    if (!name.starts_with(prefix)) continue;
    char* rest = nullptr;
    const auto writer = static_cast<pid_t>(std::strtol(name.c_str() + prefix.size(), &rest, 10));
    const long number = *rest == '-' ? std::strtol(rest + 1, nullptr, 10) : 0;
    if (writer > 0 && name == fmt::format("{}{}-{}.tmp", prefix, writer, number) &&
        kill(writer, 0) != 0 && errno == ESRCH)
      unlink(entry->path().c_str());
  }
}

void AtomicFile::fail_with_errno() const {
  fail("{}: cannot write the file: {}", target_.string(), std::strerror(errno));
}

}  // namespace onnxgrad
