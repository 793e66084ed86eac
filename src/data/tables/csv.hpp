// Low-level CSV parsing: text encodings, rows and cells, numbers, and detecting the separator.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace onnxgrad::data {

/// Converts UTF-8, UTF-16 with a byte order mark, or Windows-1252 to UTF-8. The result points into
/// `bytes` or `storage`.
std::string_view decoded_text(std::string_view bytes, std::string& storage);

/// Iterates over the rows that are not empty. If the separator is a space, a run of spaces counts
/// as one.
class CsvRows {
 public:
  CsvRows(std::string_view text, char separator) : rest_(text), separator_(separator) {}

  bool next();
  /// Trimmed, and without empty ones at the end. They last until `next`.
  const std::vector<std::string_view>& cells() const { return cells_; }
  /// How many cells the row has, with the empty ones at its end.
  size_t width() const { return width_; }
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
  size_t width_ = 0;
  int64_t line_ = 0, next_line_ = 1;
};

/// Parses a finite number whose decimal mark is `mark`. Thousands may be grouped by the other mark,
/// a space or an apostrophe. It may have a currency's sign, or be a percentage. "true" and "false"
/// are 1 and 0.
std::optional<double> number_in_cell(std::string_view cell, char mark);
/// Whether it parses with either a decimal point or a decimal comma.
bool is_number(std::string_view cell);

/// Whether it is empty, or one of the usual spellings of a missing value, such as NA.
bool is_gap(std::string_view cell);
/// 1 for yes or true, 0 for no or false, and likewise for their first letters.
std::optional<double> flag_in_cell(std::string_view cell);

/// The separator that makes the first rows look most like a table of numbers.
char find_separator(std::string_view text);

}  // namespace onnxgrad::data
