// Telling a file that is of the wrong kind for what it is.
#pragma once

#include <string_view>

namespace onnxgrad {

/// Refuses an empty file, and one of a known kind other than `wanted`, which is as in "an ONNX
/// model".
void refuse_other_kinds(std::string_view bytes, std::string_view wanted);

constexpr std::string_view kNpzFile = "an .npz file", kSafetensorsFile = "a safetensors file",
                           kImageFile = "an image", kOnnxFile = "an ONNX model";

}  // namespace onnxgrad
