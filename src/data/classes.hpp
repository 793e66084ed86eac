// Which class each output of a model stands for.
#pragma once

#include "data/samples.hpp"

namespace onnxgrad::data {

/// The model's classes, in the order of its outputs, given the distinct names that data has. Known
/// classes keep their order, and new ones follow them, sorted.
std::vector<std::string> classes_for(std::vector<std::string> names, const Wanted& wanted);

/// If all classes are named by whole numbers, a batch's labels are those numbers. This gives them,
/// or nothing if the labels are positions among the outputs.
std::vector<int64_t> class_values(const std::vector<std::string>& classes);
/// The label in a batch for each class.
std::vector<int64_t> labels_of(const std::vector<std::string>& classes);

/// The classes of a model that knows none, if its labels are exactly 1 to K, or -1 and 1.
std::vector<std::string> renumbered_classes(const Tensor& labels, const Wanted& wanted);

}  // namespace onnxgrad::data
