// Finds out from its cells what each column of a table holds.
#pragma once

#include "data/samples.hpp"
#include "data/tables/csv_dialect.hpp"

namespace onnxgrad::data {

using Columns = std::vector<size_t>;

struct ColumnKind {
  enum Kind : uint8_t {
    Numbers,  // Also flags, such as yes and no.
    Categories,
    Dates,
    Ids,       // They name the rows, or count them.
    FreeText,  // Most rows have their own, as with people's names.
    Empty,
  } kind = Numbers;
  /// Has the categories, or the format of the dates. That is empty if it is in doubt.
  onnx::ColumnEncoding encoding{};
  std::string example{};  // The place of a cell that is not a number, and that cell.
};

/// One for each of the file's columns. Only `columns` are looked at.
std::vector<ColumnKind> kinds_of_columns(const CsvFile& file, const Columns& columns);
/// Whether it is a name such as "id", "PassengerId" or "row_number".
bool is_id_name(std::string_view name);

}  // namespace onnxgrad::data
