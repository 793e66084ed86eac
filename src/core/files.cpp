// Files, through POSIX.
#include "core/files.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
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

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) fail("cannot open the file: {}", std::strerror(errno));
  struct stat status {};
  const bool regular = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode);
  const auto size = static_cast<size_t>(status.st_size);
  void* start =
      regular && size > 0 ? mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0) : nullptr;
  const int cause = errno;
  close(descriptor);
  if (!regular) fail("it is {}", S_ISDIR(status.st_mode) ? "a folder, not a file" : "not a file");
  if (start == MAP_FAILED) fail("cannot read the file: {}", std::strerror(cause));
  bytes_ = {static_cast<const char*>(start), size};
}

MappedFile::MappedFile(size_t bytes) {
  const char* chosen = std::getenv("TMPDIR");
  // Unlike /tmp, this is on disk wherever there is one.
  const std::string folder = chosen != nullptr && *chosen != '\0' ? chosen : "/var/tmp";
  std::string name = folder + "/onnxgrad-XXXXXX";
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  int cause = errno;
  void* start = MAP_FAILED;
  if (descriptor >= 0) {
    unlink(name.c_str());
    if (cause = posix_fallocate(descriptor, 0, static_cast<off_t>(bytes)); cause == 0) {
      start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
      cause = errno;
    }
    close(descriptor);
  }
  if (start == MAP_FAILED) {
    fail("cannot unpack {} MiB in {}: {}. TMPDIR chooses another folder", bytes >> 20, folder,
         std::strerror(cause));
  }
  bytes_ = {static_cast<const char*>(start), bytes};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

void MappedFile::release_pages() const {
  if (!bytes_.empty()) madvise(const_cast<char*>(bytes_.data()), bytes_.size(), MADV_DONTNEED);
}

AtomicFile::AtomicFile(std::filesystem::path target) : target_(std::move(target)) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  const fs::file_status existing = fs::status(target_, ignored);
  if (fs::exists(existing)) {
    if (!fs::is_regular_file(existing)) {
      fail("{}: cannot write the file: something that is not a file has that name",
           target_.string());
    }
    if (fs::is_symlink(target_, ignored)) target_ = fs::canonical(target_, ignored);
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
  if (std::fflush(file_) != 0 || fsync(fileno(file_)) != 0) fail_with_errno();
}

void AtomicFile::commit() {
  sync();
  if (std::rename(temporary_.c_str(), target_.c_str()) != 0) fail_with_errno();
  // The new name must last too. Not every file system can sync a folder.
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
