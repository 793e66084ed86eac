// Reading whole files, and writing them so that no half-written one is ever left.
#pragma once

#include <cstdio>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace onnxgrad {

/// Whether two paths lead to one file, or would if it existed.
bool is_same_file(const std::filesystem::path& a, const std::filesystem::path& b);
/// `path` if nothing has that name, and else the first such as "run.1.safetensors" that is free.
std::filesystem::path free_name_like(const std::filesystem::path& path);

/// A file that is read by position, for data that stays open during a run. If another program
/// shortens it, that is an error here, where a mapping would raise SIGBUS.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);
  ~InputFile();
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  const std::string& name() const { return name_; }
  int descriptor() const { return descriptor_; }
  size_t size() const { return size_; }
  void read(size_t offset, std::span<char> target) const;
  std::string read_all() const;
  /// Refuses a file that has been written to since it was opened.
  void check_unchanged() const;

 private:
  std::string name_;
  int descriptor_;
  size_t size_ = 0;
  timespec written_{};
};

/// Where scratch files lie: in TMPDIR, unless that is itself in memory, and else in /var/tmp. They
/// have no name. They take disk, and memory only while there is some to spare.
std::string scratch_folder();
/// Replaces whole pages by the mapping of a scratch file, at the same address and with the same
/// contents.
void move_to_scratch_file(std::span<char> pages);

/// A file mapped for reading.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  /// A scratch file, which may be written.
  explicit MappedFile(size_t bytes);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::string_view bytes() const { return bytes_; }
  /// Drops the pages read so far from the resident set. They come back if read again.
  void release_pages() const;
  /// Refuses a file that has been written to since it was mapped. It may be replaced or removed.
  void check_unchanged() const;

 private:
  std::string_view bytes_;
  std::filesystem::path path_;
  std::pair<uint64_t, uint64_t> device_and_inode_{};
  timespec written_{};
};

/// A file that is written under a temporary name beside its target, and renamed over it by
/// `commit`.
class AtomicFile {
 public:
  /// What to replace if the target is a symbolic link.
  enum class Link : uint8_t { ItsTarget, Itself };
  explicit AtomicFile(std::filesystem::path target, Link link = Link::ItsTarget);
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  /// The file's path until `commit`, for writers that open files by name.
  const std::filesystem::path& temporary_path() const { return temporary_; }
  void write(std::string_view bytes);
  /// Puts the contents on disk. After it, `commit` needs no more space.
  void sync();
  void commit();
  /// Removes what writers of the same target left when they were killed.
  void remove_abandoned() const;

 private:
  [[noreturn]] void fail_with_errno() const;

  std::filesystem::path target_;
  std::filesystem::path temporary_;
  std::FILE* file_ = nullptr;
};

}  // namespace onnxgrad
