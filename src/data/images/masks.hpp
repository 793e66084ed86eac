// Reads a segmentation data set: images/ and masks/, paired by name.
#pragma once

#include "data/images/image_samples.hpp"

namespace onnxgrad::data {

/// The label of a pixel that counts for nothing.
constexpr int32_t kIgnoredPixel = -100;

/// The labels are int32 [batch, height, width], at the size of the input.
/// Nothing unless the data has such folders. `given.outputs` is the number of the model's classes.
std::optional<LabelledImages> open_masks(const Dataset& dataset, const Wanted& given);

}  // namespace onnxgrad::data
