// Maps the class names in a data set to a model's outputs, and to the integer labels in a batch.
#pragma once

#include "data/samples.hpp"

namespace onnxgrad::data {

/// The model's classes, in the order of its outputs, given the distinct names that data has. Known
/// classes keep their order, and new ones follow them, sorted.
std::vector<std::string> classes_for(std::vector<std::string> names, const Wanted& wanted);

/// Each sample's class, from the name of it.
struct NamedLabels {
  std::vector<std::string> classes;  // As `classes_for` gives them.
  std::vector<int64_t> positions;    // Of each sample's class among those.
  /// As a batch has them.
  Tensor labels() const;
};
/// Names that differ only in case are one class, which is spelled as the model has it, or else as
/// most samples do. Single letters stay apart. `place` names a sample in an error.
NamedLabels label_by_name(const std::vector<std::string>& names, const Wanted& wanted,
                          const std::function<std::string(int64_t)>& place);

/// For masks and boxes, whose labels are positions: the model's classes, given the data's. Those
/// are `names`, or if that is empty, `count` without names. Training keeps the data's order, unless
/// the model was trained for `task` on these classes or more.
struct ClassPositions {
  std::vector<std::string> classes;
  std::vector<int64_t> positions;  // Of each of the data's, or -1 if the model lacks it.
};
ClassPositions classes_by_position(std::vector<std::string> names, int64_t count,
                                   std::string_view task, const Wanted& wanted);

/// If all classes are named by distinct integers, a batch's labels are those integers, and this
/// returns them. It returns nothing if the labels are simply output indices, 0 to K - 1.
std::vector<int64_t> class_values(const std::vector<std::string>& classes);
/// The label in a batch for each class.
std::vector<int64_t> labels_of(const std::vector<std::string>& classes);

/// Class names for a model that has none, if its labels are exactly 1 to K, or -1 and 1, instead of
/// counting from 0. Otherwise it returns nothing.
std::vector<std::string> renumbered_classes(const Tensor& labels, const Wanted& wanted);

}  // namespace onnxgrad::data
