// Factories for the CPU's kernels, among which select.cpp chooses, and the helpers that all kernels
// use to lay out scratch memory and to cut work into pieces.
#pragma once

#include "core/platform/memory.hpp"
#include "cpu/caches.hpp"
#include "cpu/simd/simd.hpp"
#include "runtime/device.hpp"

namespace onnxgrad::cpu {

/// What a kernel is built for: one launch, an instruction set, and the most threads that it may
/// use.
struct KernelSpec {
  const ir::Launch& launch;
  const Simd& simd;
  int workers;
};

std::unique_ptr<Kernel> elementwise_kernel(const KernelSpec& spec);
std::unique_ptr<Kernel> transpose_kernel(const KernelSpec& spec);
/// Pooling and convolution within small groups, and their gradients.
std::unique_ptr<Kernel> depthwise_kernel(const KernelSpec& spec);
/// Softmax, log-softmax and cross-entropy.
std::unique_ptr<Kernel> softmax_kernel(const KernelSpec& spec);
std::unique_ptr<Kernel> recurrence_kernel(const KernelSpec& spec);
std::unique_ptr<Kernel> attention_kernel(const KernelSpec& spec);
/// Gather and scatter.
std::unique_ptr<Kernel> indexing_kernel(const KernelSpec& spec);
std::unique_ptr<Kernel> host_call_kernel(const KernelSpec& spec);

/// An array at a fixed offset in a kernel's scratch memory, whose address is known only at run
/// time.
template <class T>
class Scratch {
 public:
  Scratch() = default;
  /// Reserves `count` elements by growing `total`: the kernel's `worker_bytes` for an array that
  /// each thread has to itself, or its `shared_bytes`.
  Scratch(size_t& total, int64_t count) : offset_(total) { total += aligned(count * sizeof(T)); }
  T* in(std::byte* scratch) const { return reinterpret_cast<T*>(scratch + offset_); }

 private:
  size_t offset_ = 0;
};

struct Range {
  int64_t first, count;

  int64_t end() const { return first + count; }
  /// Piece number `index` when the range is cut into pieces of `length`. The last may be shorter,
  /// and those past the end are empty.
  Range piece(int64_t index, int64_t length) const {
    return {first + index * length, std::clamp<int64_t>(count - index * length, 0, length)};
  }
};

/// A balanced block size: cuts `total` into the fewest equal pieces of at most `most`, and returns
/// their length, rounded up to a multiple of `multiple`.
inline int64_t even_length(int64_t total, int64_t most, int64_t multiple) {
  return round_up(ceil_div(total, std::max<int64_t>(ceil_div(total, most), 1)), multiple);
}

/// A 2-D block of linear indices: `rows` runs of `count` consecutive ones, with row stride `pitch`.
struct Runs {
  int64_t first, count, rows = 1, pitch = 0;

  int64_t size() const { return rows * count; }
  Range row(int64_t index) const { return {first + index * pitch, count}; }
};

}  // namespace onnxgrad::cpu
