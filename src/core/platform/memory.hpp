// Aligned host memory.
#pragma once

#include <cstddef>
#include <memory>

namespace onnxgrad {

constexpr size_t kAlignment = 64;

constexpr size_t aligned(size_t bytes) {
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

/// Large blocks come straight from the system, in huge pages, and go back to it when freed.
std::shared_ptr<void> allocate(size_t bytes);
/// Zeros in pages of their own, however few.
std::shared_ptr<void> allocate_pages(size_t bytes);
/// Allocates in place of a smaller block, whose pages it takes over, since a page's first use is
/// slow.
std::shared_ptr<void> allocate_over(std::shared_ptr<void> old, size_t bytes);
/// The pages of a large block are cleared only when they are first used, by the thread that does
/// so.
std::shared_ptr<void> allocate_zeros(size_t bytes);

}  // namespace onnxgrad
