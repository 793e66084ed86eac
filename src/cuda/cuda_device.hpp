// An NVIDIA GPU as a device. Each model has its own, with its own stream.
#pragma once

#include "cuda/gpu.hpp"
#include "runtime/device.hpp"

namespace onnxgrad::cuda {

struct Options {
  bool tf32 = false;
  int64_t wide_from = int64_t{1} << 30;  // From here on, a kernel's indices have 64 bits.
  int64_t most_scores = int64_t{1}
                        << 25;  // That attention holds at once, unless one head has more.
};

/// `name` is "cuda" or such as "cuda:1". Under mpirun, the first gives each process of a machine
/// its own GPU while there are enough. `host` folds its constants.
std::shared_ptr<const Device> open_device(const std::string& name, const Device& host,
                                          const Options& options = {});

/// For reading another library's memory, once the work on CUDA's default stream is done.
std::shared_ptr<Queue> lender(int ordinal);

}  // namespace onnxgrad::cuda
