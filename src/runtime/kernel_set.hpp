// A program's kernels. Launches that differ only in their buffers share one, which is prepared
// once.
#pragma once

#include <deque>
#include <unordered_map>

#include "runtime/device.hpp"

namespace onnxgrad {

/// A kernel and its arguments: `buffers[i]` is the schedule's buffer for the kernel's buffer i.
struct Call {
  Kernel* kernel = nullptr;
  std::vector<int> buffers;
};

class KernelSet {
 public:
  Call prepare(const ir::Launch& launch, const Device& device, int workers);
  size_t size() const { return entries_.size(); }

 private:
  struct Entry {
    ir::Launch launch;  // With its buffers numbered as they first appear.
    std::unique_ptr<Kernel> kernel;
  };

  std::deque<Entry> entries_;
  std::unordered_multimap<uint64_t, const Entry*> by_hash_;
};

}  // namespace onnxgrad
