// Aligned host memory.
#include "core/platform/memory.hpp"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "core/fail.hpp"

namespace onnxgrad {
namespace {

#if defined(__SANITIZE_ADDRESS__) || defined(FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION)
constexpr size_t kLarge = size_t{1} << 30;  // The sanitizer guards only the heap.
#else
constexpr size_t kLarge = size_t{2} << 20;
#endif

}  // namespace

std::shared_ptr<void> allocate(size_t bytes) {
  if (bytes < kLarge) {
    if (void* block = std::aligned_alloc(kAlignment, aligned(std::max<size_t>(bytes, 1)))) {
      return {block, std::free};
    }
  } else if (void* block =
                 mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
             block != MAP_FAILED) {
#ifdef MADV_HUGEPAGE
    madvise(block, bytes, MADV_HUGEPAGE);
#endif
    return {block, [bytes](void* start) { munmap(start, bytes); }};
  }
  fail("out of memory: cannot allocate {} MiB", bytes >> 20);
}

std::shared_ptr<void> allocate_zeros(size_t bytes) {
  std::shared_ptr<void> block = allocate(bytes);
  if (bytes < kLarge) std::memset(block.get(), 0, bytes);
  return block;
}

}  // namespace onnxgrad
