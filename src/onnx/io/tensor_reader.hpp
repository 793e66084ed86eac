// Decoding one tensor, from the file itself or from external data.
#pragma once

#include "core/copies.hpp"
#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

/// What the tensors of one model share while they are read.
struct Loading {
  std::shared_ptr<const MappedFile> file;     // Null if the bytes are the caller's.
  std::optional<std::filesystem::path> path;  // The model's. Without it, external data is refused.
  std::map<std::filesystem::path, std::weak_ptr<const MappedFile>> external_files{};
  Copies copies{};
};

/// Its elements may arrive only when the copies finish.
std::shared_ptr<TensorProto> parse_tensor(std::string_view bytes, Loading& loading);

}  // namespace onnxgrad::onnx
