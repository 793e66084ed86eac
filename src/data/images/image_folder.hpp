// Reads an image classification data set: a folder with one subfolder of images for each class.
#pragma once

#include "data/samples.hpp"

namespace onnxgrad::data {

/// If no input is wanted, it only finds the classes.
Samples open_image_folder(const Dataset& dataset, const Wanted& wanted);

}  // namespace onnxgrad::data
