// The part of the files' handling that is the same on every system.
#include "core/platform/files.hpp"

#include <atomic>
#include <cerrno>
#include <cstring>
#include <utility>

#include "core/fail.hpp"
#include "core/platform/process.hpp"
#include "core/platform/system_calls.hpp"

namespace onnxgrad {
namespace {

[[noreturn]] void fail_as_changed() { fail("the file was changed while it was in use"); }

}  // namespace

void fail_for_scratch(size_t bytes) {
  const char* const cause = std::strerror(errno);
  fail("cannot keep {} MiB in {}: {}. TMPDIR chooses another folder", bytes >> 20,
       os::scratch_folder(), cause);
}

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
    : name_(path.string()), descriptor_(os::open_for_reading(path)) {
  if (descriptor_ < 0) fail("cannot open the file: {}", std::strerror(errno));
  const std::optional<FileVersion> version = os::version_of(descriptor_);
  if (!version) {
    os::close_descriptor(descriptor_);
    std::error_code ignored;
    fail("it is {}", is_directory(path, ignored) ? "a folder, not a file" : "not a file");
  }
  version_ = *version;
}

InputFile::~InputFile() { os::close_descriptor(descriptor_); }

void InputFile::read(size_t offset, std::span<char> target) const {
  while (!target.empty()) {
    const int64_t count = os::read_at(descriptor_, offset, target);
    if (count == 0) fail_as_changed();
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail("cannot read the file: {}", std::strerror(errno));
    offset += count;
    target = target.subspan(count);
  }
}

std::string InputFile::read_all() const {
  std::string bytes(size(), '\0');
  read(0, bytes);
  check_unchanged();
  return bytes;
}

void InputFile::check_unchanged() const {
  if (os::version_of(descriptor_) != version_) fail_as_changed();
}

MappedFile::MappedFile(const std::filesystem::path& path) {
  const InputFile file(path);
  if (file.size() == 0) return;
  std::error_code ignored;
  path_ = absolute(path, ignored);
  version_ = file.version();
  const char* const start = os::map_file(file.descriptor(), file.size());
  if (start == nullptr) fail("cannot read the file: {}", std::strerror(errno));
  bytes_ = {start, file.size()};
}

MappedFile::MappedFile(size_t bytes) {
  const char* const start = os::map_scratch_file(bytes);
  if (start == nullptr) fail_for_scratch(bytes);
  bytes_ = {start, bytes};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) os::unmap_file(bytes_);
}

void MappedFile::check_unchanged() const {
  const int descriptor = os::open_for_reading(path_);
  if (descriptor < 0) return;
  const std::optional<FileVersion> now = os::version_of(descriptor);
  os::close_descriptor(descriptor);
  if (now && now->identity == version_.identity && now != version_)
    within(path_.string(), fail_as_changed);
}

void MappedFile::release_pages() const {
  release_file_pages({const_cast<char*>(bytes_.data()), bytes_.size()});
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
  temporary_ = fmt::format("{}.{}-{}.tmp", target_.string(), process_id(), counter++);
  file_ = os::open_for_writing(temporary_);
  if (file_ == nullptr) fail_with_errno();
  if (fs::exists(existing)) fs::permissions(temporary_, existing.permissions(), ignored);
}

AtomicFile::~AtomicFile() {
  if (file_ != nullptr) std::fclose(file_);
  std::error_code ignored;
  remove(temporary_, ignored);
}

void AtomicFile::close() {
  if (file_ != nullptr && std::fclose(std::exchange(file_, nullptr)) != 0) fail_with_errno();
}

const std::filesystem::path& AtomicFile::hand_over() {
  close();
  return temporary_;
}

void AtomicFile::write(std::string_view bytes) {
  if (!bytes.empty() && std::fwrite(bytes.data(), 1, bytes.size(), file_) != bytes.size()) {
    fail_with_errno();
  }
}

void AtomicFile::sync() {
  close();
  if (!os::sync_file(temporary_)) fail_with_errno();
}

void AtomicFile::commit() {
  sync();
  if (!os::replace_file(temporary_, target_)) fail_with_errno();
}

void AtomicFile::remove_abandoned() const {
  const std::string prefix = target_.filename().string() + ".";
  std::error_code ignored;
  for (std::filesystem::directory_iterator entry(absolute(target_, ignored).parent_path(), ignored),
       end;
       entry != end; entry.increment(ignored)) {
    const std::string name = entry->path().filename().string();
    if (!name.starts_with(prefix)) continue;
    char* rest = nullptr;
    const auto writer = static_cast<int>(std::strtol(name.c_str() + prefix.size(), &rest, 10));
    const long number = *rest == '-' ? std::strtol(rest + 1, nullptr, 10) : 0;
    if (writer > 0 && name == fmt::format("{}{}-{}.tmp", prefix, writer, number) &&
        !os::is_running(writer))
      remove(entry->path(), ignored);
  }
}

void AtomicFile::fail_with_errno() const {
  fail("{}: cannot write the file: {}", target_.string(), std::strerror(errno));
}

}  // namespace onnxgrad
