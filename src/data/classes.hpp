// Maps the class names in a data set to a model's outputs, and to the integer labels in a batch.
#pragma once

#include "data/samples.hpp"

namespace onnxgrad::data {

/// The model's classes, in the order of its outputs, given the distinct names that data has. Known
/// classes keep their order, and new ones follow them, sorted.
std::vector<std::string> classes_for(std::vector<std::string> names, const Wanted& wanted);

/// If all classes are named by distinct integers, a batch's labels are those integers, and this
/// returns them. It returns nothing if the labels are simply output indices, 0 to K - 1.
std::vector<int64_t> class_values(const std::vector<std::string>& classes);
/// The label in a batch for each class.
std::vector<int64_t> labels_of(const std::vector<std::string>& classes);

/// Class names for a model that has none, if its labels are exactly 1 to K, or -1 and 1, instead of
/// counting from 0. Otherwise it returns nothing.
std::vector<std::string> renumbered_classes(const Tensor& labels, const Wanted& wanted);

}  // namespace onnxgrad::data
