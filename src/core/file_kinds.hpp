// Recognises file formats by their magic bytes, to give a helpful error for the wrong kind of file.
#pragma once

#include <string_view>

namespace onnxgrad {

/// Raises an error for an empty file, and for one of a known kind other than `wanted`, which is a
/// description such as the constants below.
void refuse_other_kinds(std::string_view bytes, std::string_view wanted);

constexpr std::string_view kNpzFile = "an .npz file", kSafetensorsFile = "a safetensors file",
                           kImageFile = "an image", kOnnxFile = "an ONNX model";

}  // namespace onnxgrad
