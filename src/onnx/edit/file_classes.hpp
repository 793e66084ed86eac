// Reads and updates the class names that exporters store in a model: skl2onnx in attributes or a
// tensor, and Ultralytics in the metadata entry "names".
#pragma once

#include "onnx/io/proto.hpp"

namespace onnxgrad::onnx {

/// The class names, in output order. Empty if the file has none, or if they are just 0, 1, 2 and so
/// on.
std::vector<std::string> file_classes(const ModelProto& model);
/// Overwrites the stored names. skl2onnx's are updated only if the count is unchanged and the new
/// names fit their type.
void update_file_classes(ModelProto& model, const std::vector<std::string>& classes);
/// Resets the names to 0, 1, 2 and so on, for a new head with `count` unnamed classes.
void forget_file_classes(ModelProto& model, int64_t count);

}  // namespace onnxgrad::onnx
