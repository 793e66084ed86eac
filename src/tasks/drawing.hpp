// Draws a prediction on its image: boxes with their names, a tint for each class of a mask, or a
// caption.
#pragma once

#include "onnxgrad/predictions.hpp"

namespace onnxgrad {

/// The bytes of a JPEG or PNG file. The prediction's "input" is the image's path. Its longer side
/// is brought between `least` and `most` pixels.
std::string drawn(const Prediction& prediction, int64_t least, int64_t most, bool as_png = false,
                  bool has_caption = true);
/// Writes one image, or into a folder NAME.predicted.jpg for each, and for a mask NAME.mask.png
/// with the classes as its palette's indices. It never replaces one of the images themselves.
void write_drawings(const std::filesystem::path& path, const std::vector<Prediction>& rows);

}  // namespace onnxgrad
