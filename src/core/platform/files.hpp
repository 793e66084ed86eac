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

/// Opens a C stream, for a library that takes one. It is null, with errno, if that fails.
std::FILE* open_stream(const std::filesystem::path& path);

/// Tells a file from another, and from itself once it has been written to.
struct FileVersion {
  std::pair<uint64_t, uint64_t> identity{};
  size_t size = 0;
  uint64_t written = 0;
  bool operator==(const FileVersion&) const = default;
};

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
  const FileVersion& version() const { return version_; }
  size_t size() const { return version_.size; }
  void read(size_t offset, std::span<char> target) const;
  std::string read_all() const;
  /// Refuses a file that has been written to since it was opened.
  void check_unchanged() const;

 private:
  std::string name_;
  int descriptor_;
  FileVersion version_;
};

/// Lets whole pages leave memory, at the same address and with the same contents. On Linux they
/// become the mapping of a scratch file. On Windows, the page file backs all memory already.
void move_to_scratch_file(std::span<char> pages);
/// Where that keeps them, such as "files in /var/tmp".
std::string scratch_place();

/// A file mapped for reading.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  /// A scratch file, which may be written. Such files have no name, and lie in TMPDIR, unless that
  /// is itself in memory. They take disk, and memory only while there is some to spare.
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
  FileVersion version_;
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

  /// In place of `write`: the file's path until `commit`, for a writer that opens files by name.
  const std::filesystem::path& hand_over();
  void write(std::string_view bytes);
  /// Ends the writing, and puts the contents on disk. After it, `commit` needs no more space.
  void sync();
  void commit();
  /// Removes what writers of the same target left when they were killed.
  void remove_abandoned() const;

 private:
  void close();
  [[noreturn]] void fail_with_errno() const;

  std::filesystem::path target_;
  std::filesystem::path temporary_;
  std::FILE* file_ = nullptr;
};

}  // namespace onnxgrad
