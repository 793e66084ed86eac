// Pages come from VirtualAlloc. Large pages need a privilege that users lack, so none are asked
// for.
#include <malloc.h>

#include <algorithm>
#include <new>
#include <vector>

#include "core/platform/process.hpp"
#include "core/platform/system_calls.hpp"
#include "core/platform/windows/win32.hpp"

namespace onnxgrad {
namespace {

PROCESS_MEMORY_COUNTERS memory_counters() {
  PROCESS_MEMORY_COUNTERS counters{};
  GetProcessMemoryInfo(GetCurrentProcess(), &counters, sizeof counters);
  return counters;
}

}  // namespace

size_t resident_bytes() { return memory_counters().WorkingSetSize; }

size_t peak_resident_bytes() { return memory_counters().PeakWorkingSetSize; }

size_t available_bytes() {
  MEMORYSTATUSEX status{};
  status.dwLength = sizeof status;
  GlobalMemoryStatusEx(&status);
  return status.ullAvailPhys;
}

void trim_heap() { _heapmin(); }

size_t os::page_size() { return 4096; }

void* os::map_pages(size_t bytes, bool /*prefers_huge_pages*/) {
  return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void os::unmap_pages(void* start, size_t /*bytes*/) { VirtualFree(start, 0, MEM_RELEASE); }

void* os::remap_pages(void* /*start*/, size_t /*bytes*/, size_t /*new_bytes*/) { return nullptr; }

void* os::allocate_aligned(size_t alignment, size_t bytes) {
  return _aligned_malloc(bytes, alignment);
}

void os::free_aligned(void* block) { _aligned_free(block); }

size_t os::count_resident(Bytes pages) {
  std::vector<PSAPI_WORKING_SET_EX_INFORMATION> each(pages.size() / page_size());
  for (size_t i = 0; i < each.size(); ++i) each[i].VirtualAddress = &pages[i * page_size()];
  if (QueryWorkingSetEx(GetCurrentProcess(), each.data(), each.size() * sizeof each[0]) == 0)
    return 0;
  return std::ranges::count_if(each, [](const auto& page) { return page.VirtualAttributes.Valid; });
}

bool os::reset_pages(Bytes /*pages*/) { return false; }  // They may be the heap's.

void os::set_access(Bytes pages, bool is_allowed) {
  if (!is_allowed) {
    VirtualFree(pages.data(), pages.size(), MEM_DECOMMIT);
  } else if (VirtualAlloc(pages.data(), pages.size(), MEM_COMMIT, PAGE_READWRITE) == nullptr) {
    throw std::bad_alloc();
  }
}

void os::advise(Bytes pages, Advice advice) {
  // Unlocking pages that are not locked takes them out of the working set.
  if (advice == Advice::Release && !pages.empty()) VirtualUnlock(pages.data(), pages.size());
}

}  // namespace onnxgrad
