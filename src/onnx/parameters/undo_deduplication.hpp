// Exporters store tensors once if they start out equal, as fresh biases and norm scales do.
#pragma once

#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

/// Gives each layer its own copy of a float initializer that holds a single value. Returns the
/// copies that no note of an exporter led to, each with the tensor that it was parted from.
std::map<std::string, std::string> part_merged_tensors(GraphProto& graph);

/// Whether PyTorch's exporters made the name up, for a tensor that has none in the model.
inline bool is_made_up(std::string_view name) {
  return name.starts_with("val_") || name.starts_with("onnx::");
}

}  // namespace onnxgrad::onnx
