// The safetensors format: a length, a header in JSON, and the elements.
#pragma once

#include <filesystem>

#include "onnxgrad/tensor.hpp"

namespace onnxgrad::data {

struct Safetensors {
  Tensors tensors;
  std::map<std::string, std::string> metadata;
};

// Tensors of a type that is not supported are left out, unless they are `needed`, which is an
// error.

/// The tensors lie in the mapped file, and must not be written.
Safetensors read_safetensors(const std::filesystem::path& path,
                             const std::vector<std::string>& needed);
/// The tensors point into `bytes`, may be misaligned, and keep `owner` alive.
Safetensors parse_safetensors(std::string_view bytes, const std::shared_ptr<const void>& owner,
                              const std::vector<std::string>& needed = {});
/// Copies each tensor whose address is not a multiple of its element size.
Safetensors aligned(Safetensors contents);

void write_safetensors(const std::filesystem::path& path, const Safetensors& contents);
std::string safetensors_bytes(const Safetensors& contents);

}  // namespace onnxgrad::data
