// Decoding one tensor, from the file itself or from external data.
#pragma once

#include "onnx/proto.hpp"

namespace onnxgrad::onnx {

std::shared_ptr<TensorProto> parse_tensor(std::string_view bytes,
                                          const std::optional<std::filesystem::path>& folder);

}  // namespace onnxgrad::onnx
