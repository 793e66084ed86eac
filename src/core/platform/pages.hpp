// What paging needs of the operating system: giving pages back, and knowing how many there are.
#pragma once

#include <cstddef>
#include <span>

namespace onnxgrad {

using Bytes = std::span<char>;

/// The process's resident set.
size_t resident_bytes();
/// How much of anonymous `memory` has been used, and so is in that set.
size_t resident_bytes(Bytes memory);
/// What this process can still get: its share of what the machine and its cgroup have free.
size_t available_bytes();
/// Gives the heap's unused pages back.
void trim_heap();

/// Zeroes anonymous memory, and gives its whole pages back.
void clear_pages(Bytes memory);
/// Gives the whole pages of anonymous memory back. Using one before `allow_pages` is a fault.
void discard_pages(Bytes memory);
void allow_pages(Bytes memory);
/// Keeps huge pages off `memory`, so that using it makes none of its surroundings resident.
void use_small_pages(Bytes memory);

// These are for the mapping of a file.

/// Starts to read from the disk.
void prefetch_file_pages(Bytes mapping);
/// Makes all writable at once, which is seven times as fast as a fault on each page.
void populate_file_pages(Bytes mapping);
/// Takes the pages out of the resident set. They come back, as they were written, when used again.
void release_file_pages(Bytes mapping);

}  // namespace onnxgrad
