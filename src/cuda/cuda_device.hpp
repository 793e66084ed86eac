// The Device for an NVIDIA GPU. Each model has its own, with its own stream. It prepares each
// launch of a schedule as a Plan (plan.hpp), and runs programs as CUDA graphs (executor.cpp).
#pragma once

#include "cuda/gpu.hpp"
#include "runtime/device.hpp"

namespace onnxgrad::cuda {

struct Options {
  bool tf32 = false;
  // A kernel uses 64-bit indices if one of its sizes or offsets reaches this.
  int64_t wide_from = int64_t{1} << 30;
  // The most scores that unfused attention holds at once, unless one head has more.
  int64_t most_scores = int64_t{1} << 25;
  // The optional passes of these names.
  bool split_k = true, join = true, lanes = true;
};

/// `name` is "cuda", or has an ordinal, as in "cuda:1". Under mpirun, plain "cuda" gives each
/// process of a machine its own GPU while there are enough. Constants are folded on `host`.
std::shared_ptr<const Device> open_device(const std::string& name, const Device& host,
                                          const Options& options = {});

/// A queue for reading GPU memory that another library owns. It first waits for the work on CUDA's
/// default stream.
std::shared_ptr<Queue> lender(int ordinal);

}  // namespace onnxgrad::cuda
