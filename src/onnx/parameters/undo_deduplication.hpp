// Undoes the deduplication of initializers. Exporters and simplifiers store equal tensors once,
// such as the all-zero biases and all-one norm scales of an untrained model. Training that one
// tensor would tie layers that are meant to be independent.
#pragma once

#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

/// Gives each layer its own copy of a float initializer whose elements are all equal. Returns a map
/// from copy to original for the copies that were inferred from the graph alone, without a hint
/// from the exporter.
std::map<std::string, std::string> undo_deduplication(GraphProto& graph);

/// Whether a PyTorch exporter generated this name, for a tensor that has none in the source model.
inline bool is_made_up(std::string_view name) {
  return name.starts_with("val_") || name.starts_with("onnx::");
}

}  // namespace onnxgrad::onnx
