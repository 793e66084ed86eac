// The safetensors format: a length, a header in JSON, and the elements.
#pragma once

#include <filesystem>

#include "onnxgrad/tensor.hpp"

namespace onnxgrad::data {

struct Safetensors {
  Tensors tensors;
  std::map<std::string, std::string> metadata;
};

/// The tensors lie in the mapped file, and must not be written.
Safetensors read_safetensors(const std::filesystem::path& path);
void write_safetensors(const std::filesystem::path& path, const Safetensors& contents);

}  // namespace onnxgrad::data
