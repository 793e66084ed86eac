// What the CPU tells the passes and the runtime. Its kernels are chosen in select.cpp.
#include "cpu/cpu_device.hpp"

#include "cpu/select.hpp"
#include "onnxgrad/threads.hpp"

namespace onnxgrad::cpu {

std::shared_ptr<void> CpuDevice::allocate(size_t bytes) const { return onnxgrad::allocate(bytes); }

std::shared_ptr<void> CpuDevice::allocate_over(std::shared_ptr<void> old, size_t bytes) const {
  return onnxgrad::allocate_over(std::move(old), bytes);
}

int CpuDevice::workers() const { return get_threads(); }

ir::Target CpuDevice::target() const {
  // The microkernel is at least two vectors wide, so AVX2 too does best with 16 filters.
  return {.vector_floats = kMostLanes,
          .tiny_matmul = {.min_batch = 64, .max_volume = 64, .max_vector_volume = 256},
          .strided = {.min_stride = 8, .min_size = 16384},
          .min_prologue_size = l2_floats(),
          .takes_prologue = takes_prologue,
          .unpacks = [](const ir::Quantization& form) {
            return form.bits == 4 && form.block % (2 * kMostLanes) == 0 &&
                   form.block <= kLargestNibbleBlock;
          }};
}

std::unique_ptr<Kernel> CpuDevice::prepare(const ir::Launch& launch, int workers) const {
  return select_kernel({launch, simd_, workers}, forced_);
}

const Device& device() {
  static const CpuDevice instance(default_simd());
  return instance;
}

}  // namespace onnxgrad::cpu
