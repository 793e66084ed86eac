// Generated kernels: compiled once, and kept in the process and on disk.
#pragma once

#include <atomic>

#include "cuda/gpu.hpp"

namespace onnxgrad::cuda {

struct Function {
  std::string head, body;
  std::atomic<void*> loaded = nullptr;
};

/// The same text on the same GPU gives the same function, which stays until the process ends.
Function& function_for(const Gpu& gpu, const std::string& head, const std::string& body);
/// Compiles those that are not on disk, on all cores.
void load_all(Gpu& gpu, std::vector<Function*> functions);

}  // namespace onnxgrad::cuda
