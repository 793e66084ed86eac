// Finds a table's labels, and decides whether they are class names, class numbers or regression
// targets.
#pragma once

#include "data/tables/column_kinds.hpp"

namespace onnxgrad::data {

/// The names that the labels' columns may have, the likeliest first.
std::vector<std::string> usual_label_names(const Wanted& wanted);
/// Empty if there are none, and none are wanted.
Columns label_columns(const CsvFile& file, const Dataset& dataset, const Wanted& wanted);
/// Encodes class names as integer labels, and sets `classes`. Undefined if the labels are numbers.
Tensor named_labels(const CsvFile& file, size_t column, const Wanted& wanted,
                    std::vector<std::string>& classes);
/// Whole numbers become classes, unless the model has one output and they look like regression
/// targets. `labels` are the column's values.
Tensor as_classes_if_whole(const CsvFile& file, size_t column, const Tensor& labels,
                           const Wanted& wanted);

}  // namespace onnxgrad::data
