// Reads an image classification data set: a folder with one subfolder of images for each class.
#pragma once

#include "data/samples.hpp"

namespace onnxgrad::data {

/// Labels must be wanted. If no input is, it only finds the classes.
Samples open_class_folders(const Dataset& dataset, const Wanted& wanted);

}  // namespace onnxgrad::data
