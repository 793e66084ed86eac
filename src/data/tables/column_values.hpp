// Reads a table's columns into an array, with one number for each cell.
#pragma once

#include "data/tables/column_kinds.hpp"

namespace onnxgrad::data {

/// The columns that make up one array of a batch.
struct ColumnGroup {
  std::string key;
  Columns columns;
  Shape shape;  // Of one sample.
  DType dtype;
  bool is_text = false;               // The cells are given as their `text_code`s.
  onnx::ColumnEncodings encodings{};  // Empty if all are numbers, and nothing is known of them.
};

/// A gap becomes NaN if `takes_gaps`, and is else an error. A category that is not listed is a gap,
/// and gets a line in `notes`.
Tensor read_columns(const CsvFile& file, const ColumnGroup& group, int64_t rows, bool takes_gaps,
                    const Wanted& wanted, std::vector<std::string>& notes);
/// Sets each encoding's statistics from those `rows` of an array of floats, and its other members
/// from all.
void measure_columns(const Tensor& array, const std::vector<int64_t>& rows,
                     onnx::ColumnEncodings& encodings);
/// Replaces each NaN by its column's mean, or for a category by -1.
void fill_gaps(const Tensor& array, const onnx::ColumnEncodings& encodings);
/// Such as "age 34, town Oslo", for one row of such an array.
std::string row_text(const Tensor& array, int64_t row, const std::vector<std::string>& names,
                     const onnx::ColumnEncodings& encodings);

}  // namespace onnxgrad::data
