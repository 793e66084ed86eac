// Aligned host memory.
#include "core/platform/memory.hpp"

#include <cstring>

#include "core/fail.hpp"
#include "core/platform/system_calls.hpp"

namespace onnxgrad {
namespace {

#if defined(__SANITIZE_ADDRESS__) || defined(FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION)
constexpr size_t kLarge = size_t{1} << 30;  // The sanitizer guards only the heap.
#else
constexpr size_t kLarge = size_t{2} << 20;
#endif

struct Unmap {
  size_t bytes;
  void operator()(void* start) const {
    if (bytes > 0) os::unmap_pages(start, bytes);
  }
};

[[noreturn]] void fail_to_allocate(size_t bytes) {
  fail("out of memory: cannot allocate {} MiB", bytes >> 20);
}

}  // namespace

std::shared_ptr<void> allocate(size_t bytes) {
  if (bytes >= kLarge) return allocate_pages(bytes);
  void* block = os::allocate_aligned(kAlignment, aligned(std::max<size_t>(bytes, 1)));
  if (block == nullptr) fail_to_allocate(bytes);
  return {block, os::free_aligned};
}

std::shared_ptr<void> allocate_pages(size_t bytes) {
  void* block = os::map_pages(bytes, bytes >= kLarge);
  if (block == nullptr) fail_to_allocate(bytes);
  return {block, Unmap{bytes}};
}

std::shared_ptr<void> allocate_over(std::shared_ptr<void> old, size_t bytes) {
  if (Unmap* mapping = std::get_deleter<Unmap>(old); mapping != nullptr && old.use_count() == 1) {
    if (void* block = os::remap_pages(old.get(), mapping->bytes, bytes)) {
      mapping->bytes = 0;
      return {block, Unmap{bytes}};
    }
  }
  old.reset();
  return allocate(bytes);
}

std::shared_ptr<void> allocate_zeros(size_t bytes) {
  std::shared_ptr<void> block = allocate(bytes);
  if (bytes < kLarge) std::memset(block.get(), 0, bytes);
  return block;
}

}  // namespace onnxgrad
