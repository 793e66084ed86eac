// The cache of generated kernels. Each is compiled once with NVRTC, and kept in memory and on disk.
#pragma once

#include <atomic>

#include "cuda/gpu.hpp"

namespace onnxgrad::cuda {

/// One kernel. Its source is `head`, then the prelude (all of kernels/*.cuh), and then a __global__
/// function around `body`.
struct Function {
  std::string head, body;
  std::atomic<void*> loaded = nullptr;
};

/// The same text on the same GPU gives the same function, which stays until the process ends.
Function& function_for(const Gpu& gpu, const std::string& head, const std::string& body);
/// Loads the functions that are not loaded yet. Those not on disk are compiled in parallel.
void load_all(Gpu& gpu, std::vector<Function*> functions);

}  // namespace onnxgrad::cuda
