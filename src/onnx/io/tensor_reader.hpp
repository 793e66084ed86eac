// Decodes one TensorProto, whose elements are in the model file or in external data.
#pragma once

#include <set>

#include "core/copies.hpp"
#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

/// State shared by all tensors while one model is read.
struct Loading {
  std::shared_ptr<const MappedFile> file;  // Null if the bytes are the caller's.
  /// The model's path. Without it, external data is an error.
  std::optional<std::filesystem::path> path;
  int64_t allowance = INT64_MAX;  // The bytes that may still be read into memory.
  std::map<std::filesystem::path, std::weak_ptr<const MappedFile>> external_files{};
  std::set<std::string> locations{};  // Of those files, as the model names them.
  Copies copies{};
  /// The bytes of `file` that were parsed since its pages were last released.
  size_t unreleased = 0;
};

/// The elements may be filled in only when `loading.copies.finish()` is called.
std::shared_ptr<TensorProto> parse_tensor(std::string_view bytes, Loading& loading);

}  // namespace onnxgrad::onnx
