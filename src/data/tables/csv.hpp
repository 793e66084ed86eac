// The rows, cells and numbers of CSV files.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace onnxgrad::data {

/// As UTF-8, from that, UTF-16 with a byte order mark, or Windows-1252. It may lie in `storage`.
std::string_view decoded_text(std::string_view bytes, std::string& storage);

/// Walks the rows that are not empty. A space as the separator stands for any run of them.
class CsvRows {
 public:
  CsvRows(std::string_view text, char separator) : rest_(text), separator_(separator) {}

  bool next();
  /// Trimmed, and without empty ones at the end. They last until `next`.
  const std::vector<std::string_view>& cells() const { return cells_; }
  /// The line that the row starts on, from 1.
  int64_t line() const { return line_; }

 private:
  bool ends_cell(char letter) const {
    return letter == separator_ || letter == '\n' || letter == '\r';
  }
  std::string_view take_cell();
  std::string_view take_quoted();

  std::string_view rest_;
  char separator_;
  std::vector<std::string_view> cells_;
  std::deque<std::string> unquoted_;
  int64_t line_ = 0, next_line_ = 1;
};

/// With `mark` before the decimals, and perhaps the other mark, a space or an apostrophe between
/// thousands. True and false are 1 and 0. It is finite.
std::optional<double> number_in_cell(std::string_view cell, char mark);
/// Under either mark.
bool is_number(std::string_view cell);

/// The one under which the first rows look most like a table of numbers.
char find_separator(std::string_view text);

}  // namespace onnxgrad::data
