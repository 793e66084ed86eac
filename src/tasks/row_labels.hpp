// The labels of a file of texts or of images' paths, for the tasks that have a head.
#pragma once

#include "tasks/task.hpp"

namespace onnxgrad {

/// For each row, the values under the label keys, each as text, with lists spelled out. Whole
/// numbers have no decimals, and true and false are 1 and 0.
struct RowLabels {
  RowLabels(const data::TextRows& rows, bool is_multi_label);

  /// Each row's labels as numbers, as many as the first has. Another is an error that names its
  /// row.
  std::vector<double> numbers(const data::TextRows& rows) const;

  std::vector<std::vector<std::string>> values;
  bool are_lists = false;    // Some row has a list, or there are several keys.
  bool are_numbers = false;  // Most rows have a number, so that any others are mistakes.
  bool are_vectors = false;  // Each row has as many numbers, which are no classes and no flags.
};

/// The texts or images with `labels`, or only the `classes` if no input is wanted.
data::Samples labelled_samples(const RowJob& job, const data::Wanted& wanted, const Tensor& labels,
                               const std::vector<std::string>& classes);

}  // namespace onnxgrad
