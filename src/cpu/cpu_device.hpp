// The CPU as a device.
#pragma once

#include "cpu/simd.hpp"
#include "runtime/device.hpp"

namespace onnxgrad::cpu {

class CpuDevice : public Device {
 public:
  explicit CpuDevice(const Simd& simd) : simd_(simd) {}

  std::shared_ptr<void> allocate(size_t bytes) const override;
  int workers() const override;
  bool takes_prologue(const ir::Step& step) const override;
  std::unique_ptr<Kernel> prepare(const ir::Step& step, int workers) const override;

 private:
  const Simd& simd_;
};

/// With the default instruction set.
const Device& device();

}  // namespace onnxgrad::cpu
