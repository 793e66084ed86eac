// What the platform layer's common code needs of each operating system, in linux/ or windows/.
// A call that fails sets errno.
#pragma once

#include <cstdio>
#include <optional>

#include "core/platform/files.hpp"
#include "core/platform/pages.hpp"

namespace onnxgrad::os {

/// Returns a descriptor, or -1. The file may still be renamed or removed.
int open_for_reading(const std::filesystem::path& path);
void close_descriptor(int descriptor);
/// Nothing unless it is a regular file.
std::optional<FileVersion> version_of(int descriptor);
/// Returns how many bytes it has read, or -1.
int64_t read_at(int descriptor, size_t offset, Bytes target);

/// These two return null if they fail.
const char* map_file(int descriptor, size_t bytes);
char* map_scratch_file(size_t bytes);
void unmap_file(std::string_view mapping);
std::string scratch_folder();

/// Creates or empties the file.
std::FILE* open_for_writing(const std::filesystem::path& path);
bool sync_file(const std::filesystem::path& path);
/// Renames durably, even over a file that is open or mapped.
bool replace_file(const std::filesystem::path& source, const std::filesystem::path& target);
bool is_running(int process);

size_t page_size();
/// Readable and writable zeros, or null.
void* map_pages(size_t bytes, bool prefers_huge_pages);
void unmap_pages(void* start, size_t bytes);
/// Grows a block of `map_pages`, which may move. If it cannot, it returns null and changes nothing.
void* remap_pages(void* start, size_t bytes, size_t new_bytes);
void* allocate_aligned(size_t alignment, size_t bytes);
void free_aligned(void* block);

// These take whole pages.

size_t count_resident(Bytes pages);
/// Turns anonymous pages into zeros that take no memory. Returns whether it could.
bool reset_pages(Bytes pages);
/// Forbidding access also drops the contents.
void set_access(Bytes pages, bool is_allowed);
enum class Advice : uint8_t { SmallPages, WillRead, WillWrite, Release };
void advise(Bytes pages, Advice advice);

}  // namespace onnxgrad::os

namespace onnxgrad {

/// Says that a scratch file could not be made, and why, from errno.
[[noreturn]] void fail_for_scratch(size_t bytes);

}  // namespace onnxgrad
