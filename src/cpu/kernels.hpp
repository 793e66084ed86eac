// The CPU's kernels, and what they are all built with.
#pragma once

#include "core/platform/memory.hpp"
#include "cpu/caches.hpp"
#include "cpu/simd/simd.hpp"
#include "runtime/device.hpp"

namespace onnxgrad::cpu {

/// What a kernel is prepared for.
struct KernelSpec {
  const ir::Launch& launch;
  const Simd& simd;
  int workers;
};

std::unique_ptr<Kernel> elementwise_kernel(const KernelSpec& spec);
std::unique_ptr<Kernel> transpose_kernel(const KernelSpec& spec);
/// Pooling and convolution within small groups, and their gradients.
std::unique_ptr<Kernel> depthwise_kernel(const KernelSpec& spec);
/// Softmax, its logarithm, and cross-entropy.
std::unique_ptr<Kernel> softmax_kernel(const KernelSpec& spec);
std::unique_ptr<Kernel> recurrence_kernel(const KernelSpec& spec);
std::unique_ptr<Kernel> attention_kernel(const KernelSpec& spec);
/// Gather and scatter.
std::unique_ptr<Kernel> indexing_kernel(const KernelSpec& spec);
std::unique_ptr<Kernel> host_call_kernel(const KernelSpec& spec);

/// An array within a kernel's scratch.
template <class T>
class Scratch {
 public:
  Scratch() = default;
  /// Adds its size to `total`.
  Scratch(size_t& total, int64_t count) : offset_(total) { total += aligned(count * sizeof(T)); }
  T* in(std::byte* scratch) const { return reinterpret_cast<T*>(scratch + offset_); }

 private:
  size_t offset_ = 0;
};

struct Range {
  int64_t first, count;

  int64_t end() const { return first + count; }
  /// Piece `index`, when it is cut into pieces of `length`.
  Range piece(int64_t index, int64_t length) const {
    return {first + index * length, std::clamp<int64_t>(count - index * length, 0, length)};
  }
};

/// The length of the fewest equal pieces that are no longer than `most`.
inline int64_t even_length(int64_t total, int64_t most, int64_t multiple) {
  return round_up(ceil_div(total, std::max<int64_t>(ceil_div(total, most), 1)), multiple);
}

/// Runs of `count` indices that start `pitch` apart.
struct Runs {
  int64_t first, count, rows = 1, pitch = 0;

  int64_t size() const { return rows * count; }
  Range row(int64_t index) const { return {first + index * pitch, count}; }
};

}  // namespace onnxgrad::cpu
