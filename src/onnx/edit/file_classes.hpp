// The classes that other exporters write into a file: skl2onnx as attributes or a tensor, and
// Ultralytics as the metadata "names".
#pragma once

#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

/// In the order of the outputs. Empty if the file has none, or only counts them from 0.
std::vector<std::string> file_classes(const ModelProto& model);
/// Updates those that the file has, wherever the new ones are as many and of the same type.
void update_file_classes(ModelProto& model, const std::vector<std::string>& classes);
/// For a new head with that many outputs, whose classes have no names yet.
void forget_file_classes(ModelProto& model, int64_t count);

}  // namespace onnxgrad::onnx
