// The CPU as a device.
#pragma once

#include "cpu/simd/simd.hpp"
#include "runtime/device.hpp"

namespace onnxgrad::cpu {

class CpuDevice : public Device {
 public:
  /// A test can name a kernel in `forced`, which then runs each step that it can.
  explicit CpuDevice(const Simd& simd, std::string_view forced = {})
      : simd_(simd), forced_(forced) {}

  std::shared_ptr<void> allocate(size_t bytes) const override;
  int workers() const override;
  ir::Target target() const override;
  std::unique_ptr<Kernel> prepare(const ir::Launch& launch, int workers) const override;

 private:
  const Simd& simd_;
  std::string forced_;
};

/// With the default instruction set.
const Device& device();

}  // namespace onnxgrad::cpu
