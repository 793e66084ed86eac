// The Linux implementation.
#include "core/platform/pages.hpp"

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <vector>

#include "core/platform/cgroup.hpp"
#include "core/platform/process.hpp"

namespace onnxgrad {
namespace {

size_t page_size() {
  static const size_t size = sysconf(_SC_PAGESIZE);
  return size;
}

size_t offset_in_page(const char* address) {
  return reinterpret_cast<uintptr_t>(address) % page_size();
}

/// The pages that lie wholly within `memory`.
Bytes inner_pages(Bytes memory) {
  const size_t head = (page_size() - offset_in_page(memory.data())) % page_size();
  if (head >= memory.size()) return memory.first(0);
  return memory.subspan(head, (memory.size() - head) / page_size() * page_size());
}

/// The pages that hold any of `memory`.
Bytes outer_pages(Bytes memory) {
  const size_t head = offset_in_page(memory.data());
  return {memory.data() - head,
          (head + memory.size() + page_size() - 1) / page_size() * page_size()};
}

void advise(Bytes pages, int advice) {
  if (!pages.empty()) madvise(pages.data(), pages.size(), advice);
}

}  // namespace

size_t resident_bytes() { return number_after("VmRSS:", "/proc/self/status").value_or(0) << 10; }

size_t resident_bytes(Bytes memory) {
  const Bytes pages = outer_pages(memory);
  std::vector<unsigned char> flags(pages.size() / page_size());
  if (memory.empty() || mincore(pages.data(), pages.size(), flags.data()) != 0) return 0;
  const size_t count = std::ranges::count_if(flags, [](int flag) { return (flag & 1) != 0; });
  return std::min(count * page_size(), memory.size());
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

void clear_pages(Bytes memory) {
  const Bytes pages = inner_pages(memory);
  std::fill(memory.data(), pages.data(), 0);
  if (pages.empty() || madvise(pages.data(), pages.size(), MADV_DONTNEED) != 0)
    std::ranges::fill(pages, 0);
  std::fill(pages.data() + pages.size(), memory.data() + memory.size(), 0);
}

void discard_pages(Bytes memory) {
  const Bytes pages = inner_pages(memory);
  advise(pages, MADV_DONTNEED);
  if (!pages.empty()) mprotect(pages.data(), pages.size(), PROT_NONE);
}

void allow_pages(Bytes memory) {
  if (const Bytes pages = inner_pages(memory); !pages.empty())
    mprotect(pages.data(), pages.size(), PROT_READ | PROT_WRITE);
}

void use_small_pages(Bytes memory) { advise(outer_pages(memory), MADV_NOHUGEPAGE); }

void prefetch_file_pages(Bytes mapping) { advise(mapping, MADV_WILLNEED); }

void populate_file_pages(Bytes mapping) {
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack.
  advise(mapping, kPopulateWrite);
}

void release_file_pages(Bytes mapping) { advise(mapping, MADV_DONTNEED); }

}  // namespace onnxgrad
