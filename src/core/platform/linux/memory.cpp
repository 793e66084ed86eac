// Pages come from mmap, and the figures about them from /proc.
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <vector>

#include "core/platform/cgroup.hpp"
#include "core/platform/process.hpp"
#include "core/platform/system_calls.hpp"

namespace onnxgrad {

size_t resident_bytes() { return number_after("VmRSS:", "/proc/self/status").value_or(0) << 10; }

size_t peak_resident_bytes() {
  // Unlike getrusage, this does not count what the parent held when it forked.
  return number_after("VmHWM:", "/proc/self/status").value_or(0) << 10;
}

size_t available_bytes() {
  constexpr int64_t kUnlimited = int64_t{1} << 50;
  const int64_t of_machine =
      number_after("MemAvailable:", "/proc/meminfo").value_or(kUnlimited >> 10) << 10;
  return std::min(of_machine, memory_left_in_cgroup().value_or(kUnlimited)) / launched_here();
}

void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

size_t os::page_size() {
  static const size_t size = sysconf(_SC_PAGESIZE);
  return size;
}

void* os::map_pages(size_t bytes, bool prefers_huge_pages) {
  void* block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED) return nullptr;
  if (prefers_huge_pages) madvise(block, bytes, MADV_HUGEPAGE);
  return block;
}

void os::unmap_pages(void* start, size_t bytes) { munmap(start, bytes); }

void* os::remap_pages(void* start, size_t bytes, size_t new_bytes) {
  void* block = mremap(start, bytes, new_bytes, MREMAP_MAYMOVE);
  return block == MAP_FAILED ? nullptr : block;
}

void* os::allocate_aligned(size_t alignment, size_t bytes) {
  return std::aligned_alloc(alignment, bytes);
}

void os::free_aligned(void* block) { std::free(block); }

size_t os::count_resident(Bytes pages) {
  std::vector<unsigned char> flags(pages.size() / page_size());
  if (mincore(pages.data(), pages.size(), flags.data()) != 0) return 0;
  return std::ranges::count_if(flags, [](int flag) { return (flag & 1) != 0; });
}

bool os::reset_pages(Bytes pages) {
  return madvise(pages.data(), pages.size(), MADV_DONTNEED) == 0;
}

void os::set_access(Bytes pages, bool is_allowed) {
  if (!is_allowed) reset_pages(pages);
  mprotect(pages.data(), pages.size(), is_allowed ? PROT_READ | PROT_WRITE : PROT_NONE);
}

void os::advise(Bytes pages, Advice advice) {
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack.
  constexpr std::array kAdvice{MADV_NOHUGEPAGE, MADV_WILLNEED, kPopulateWrite, MADV_DONTNEED};
  if (!pages.empty()) madvise(pages.data(), pages.size(), kAdvice.at(static_cast<size_t>(advice)));
}

}  // namespace onnxgrad
