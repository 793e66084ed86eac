// The labels of a file of texts, for the tasks that have a head.
#pragma once

#include "tasks/task.hpp"

namespace onnxgrad {

/// For each row, the values under the label keys, each as text, with lists spelled out. Whole
/// numbers have no decimals, and true and false are 1 and 0.
struct TextLabels {
  explicit TextLabels(const data::TextRows& rows);

  /// Each row's one label as a number. Another is an error that names its row.
  std::vector<double> numbers(const data::TextRows& rows) const;

  std::vector<std::vector<std::string>> values;
  bool are_lists = false;    // Some row has a list, or there are several keys.
  bool are_numbers = false;  // Most rows have a number, so that any others are mistakes.
};

/// The texts with `labels`, or only the `classes` if no input is wanted.
data::Samples labelled_samples(const TextJob& job, const data::Wanted& wanted, const Tensor& labels,
                               const std::vector<std::string>& classes);
/// The name of each of a classifier's `count` classes, or else its number.
std::vector<std::string> names_of_classes(const TextModel& model, int64_t count);

}  // namespace onnxgrad
