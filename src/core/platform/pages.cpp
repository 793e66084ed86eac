// Rounds ranges to whole pages, for the system's calls.
#include "core/platform/pages.hpp"

#include <algorithm>

#include "core/platform/system_calls.hpp"

namespace onnxgrad {
namespace {

using os::page_size;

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

}  // namespace

size_t resident_bytes(Bytes memory) {
  if (memory.empty()) return 0;
  return std::min(os::count_resident(outer_pages(memory)) * page_size(), memory.size());
}

void clear_pages(Bytes memory) {
  const Bytes pages = inner_pages(memory);
  std::fill(memory.data(), pages.data(), 0);
  if (pages.empty() || !os::reset_pages(pages)) std::ranges::fill(pages, 0);
  std::fill(pages.data() + pages.size(), memory.data() + memory.size(), 0);
}

void discard_pages(Bytes memory) {
  if (const Bytes pages = inner_pages(memory); !pages.empty()) os::set_access(pages, false);
}

void allow_pages(Bytes memory) {
  if (const Bytes pages = inner_pages(memory); !pages.empty()) os::set_access(pages, true);
}

void use_small_pages(Bytes memory) { os::advise(outer_pages(memory), os::Advice::SmallPages); }

void prefetch_file_pages(Bytes mapping) { os::advise(mapping, os::Advice::WillRead); }

void populate_file_pages(Bytes mapping) { os::advise(mapping, os::Advice::WillWrite); }

void release_file_pages(Bytes mapping) { os::advise(mapping, os::Advice::Release); }

}  // namespace onnxgrad
