// Assigns a table's columns to a model's inputs.
#pragma once

#include "data/tables/column_values.hpp"
#include "data/tables/windows.hpp"

namespace onnxgrad::data {

struct ColumnChoice {
  std::vector<ColumnGroup> groups;  // One for each input.
  bool is_new = false;              // The model does not remember these columns.
  std::optional<WindowShape> window;
  /// Columns that are not for the model, but name the rows or give their order.
  std::optional<size_t> ids, dates;
  std::string date_format;
  std::vector<std::string> left_out;  // Each with the reason.
};

ColumnChoice choose_columns(const CsvFile& file, const Dataset& dataset, const Wanted& wanted,
                            const Columns& labels);

}  // namespace onnxgrad::data
