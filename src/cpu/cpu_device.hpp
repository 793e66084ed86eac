// The CPU's implementation of the Device interface, for one instruction set.
#pragma once

#include "cpu/simd/simd.hpp"
#include "runtime/device.hpp"

namespace onnxgrad::cpu {

class CpuDevice : public Device {
 public:
  /// A test can name a kernel in `forced`, which then runs every launch that it is able to.
  explicit CpuDevice(const Simd& simd, std::string_view forced = {})
      : simd_(simd), forced_(forced) {}

  std::shared_ptr<void> allocate(size_t bytes) const override;
  std::shared_ptr<void> allocate_over(std::shared_ptr<void> old, size_t bytes) const override;
  int workers() const override;
  ir::Target target() const override;
  std::unique_ptr<Kernel> prepare(const ir::Launch& launch, int workers) const override;

 private:
  const Simd& simd_;
  std::string forced_;
};

/// The CPU device with the default instruction set.
const Device& device();

}  // namespace onnxgrad::cpu
