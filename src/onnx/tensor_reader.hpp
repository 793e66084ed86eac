// Decoding one tensor, from the file itself or from external data.
#pragma once

#include "core/copies.hpp"
#include "onnx/proto.hpp"

namespace onnxgrad::onnx {

/// Where a model's bytes come from.
struct Provenance {
  std::shared_ptr<const MappedFile> file;       // Null if they are the caller's.
  std::optional<std::filesystem::path> folder;  // Without one, external data is refused.
};

/// Its elements may arrive only when `copies` finish.
std::shared_ptr<TensorProto> parse_tensor(std::string_view bytes, const Provenance& provenance,
                                          Copies& copies);

}  // namespace onnxgrad::onnx
