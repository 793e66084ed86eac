// Detects a CSV file's dialect (separator, header row and decimal mark), and gives access to its
// rows, and to its columns by name.
#pragma once

#include <functional>

#include "data/tables/csv.hpp"
#include "onnxgrad/data.hpp"

namespace onnxgrad::data {

/// The separator under which one of the first rows has the most of `names` as its cells, or 0.
char separator_by_header(std::string_view text, const std::vector<std::string>& names);
/// In lower case, and without spaces, hyphens and underscores.
std::string loosely(std::string_view name);

class CsvFile {
 public:
  struct Row {
    const std::vector<std::string_view>& cells;
    int64_t line;
    size_t width;  // With the empty cells at its end.
    std::string_view operator[](size_t column) const {
      return column < cells.size() ? cells[column] : std::string_view();
    }
  };

  /// A row that has one of the `expected` names is the header. A row of units under it is skipped.
  CsvFile(std::string_view text, const Dataset& dataset, const std::vector<std::string>& expected);

  /// Without a header, they are the columns' numbers, from 1.
  const std::vector<std::string>& names() const { return names_; }
  bool has_header() const { return has_header_; }
  /// Finds a column by name. An exact match wins, and otherwise case, spaces, hyphens and
  /// underscores are ignored.
  std::optional<size_t> find(const std::string& name) const;
  /// Like `find`, but it throws if there is none. It also takes "first" and "last".
  size_t column(const std::string& name) const;

  /// Stops when `visit` returns false.
  void each_row(const std::function<bool(const Row&)>& visit) const;
  /// Refuses a row that ends before `column`, as it is more likely cut short than full of gaps.
  void check_reaches(const Row& row, size_t column) const;
  /// Infers the decimal mark from the numbers in those columns, unless the dataset gave one.
  void find_decimal_mark(const std::vector<size_t>& columns);
  char mark() const { return mark_; }
  double number(const Row& row, size_t column) const;
  /// Such as `row 7, column "age"`.
  std::string place(int64_t line, size_t column) const;

 private:
  size_t usual_width() const;
  /// The cells of the first rows after `rows`, by column.
  std::vector<std::vector<std::string>> columns_below(const CsvRows& above) const;
  bool is_like_rows_below(const CsvRows& rows) const;
  void take_header(const CsvRows& rows);
  void skip_units();
  void find_header(const std::vector<std::string>& expected);

  std::string_view text_;
  char separator_, mark_;
  std::string mark_reason_ = "that is chosen";
  std::vector<std::string> names_;
  std::multimap<std::string, size_t> by_name_;
  bool has_header_ = false;
  int64_t first_line_ = 0;  // The line on which the data starts.
};

}  // namespace onnxgrad::data
