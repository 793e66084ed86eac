// Reading whole files, and writing them so that no half-written one is ever left.
#pragma once

#include <cstdio>
#include <filesystem>
#include <string_view>

namespace onnxgrad {

/// A file mapped for reading.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  /// A nameless file in the folder for temporary files, which may be written. It takes disk, and
  /// memory only while there is some to spare.
  explicit MappedFile(size_t bytes);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::string_view bytes() const { return bytes_; }
  /// Drops the pages read so far from the resident set. They come back if read again.
  void release_pages() const;

 private:
  std::string_view bytes_;
};

/// Is written beside its target, which it replaces only in `commit`.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path target);
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  /// Where the contents lie until then, for writers that open files by name.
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
