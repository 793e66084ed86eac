// Heuristics that find the header row, below any title lines, and the decimal mark.
#include "data/tables/csv_dialect.hpp"

#include <algorithm>
#include <set>
#include <span>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace onnxgrad::data {
namespace {

constexpr int kRowsToLookAt = 200;

std::string loosely(std::string_view name) {
  std::string loose = lowercase(composed(name));
  std::erase_if(loose, [](char c) { return c == ' ' || c == '_' || c == '-' || c == '\n'; });
  return loose;
}

/// Whether the cells are 0, 1, 2, ..., the header that pandas writes for unnamed columns. A named
/// column may stand at either end.
bool counts_from_zero(std::span<const std::string_view> cells) {
  if (!is_number(cells.front())) cells = cells.subspan(1);
  if (!cells.empty() && !is_number(cells.back())) cells = cells.first(cells.size() - 1);
  for (size_t i = 0; i < cells.size(); ++i) {
    if (cells[i] != std::to_string(i)) return false;
  }
  return cells.size() > 2;
}

const char* name_of_mark(char mark) { return mark == '.' ? "point" : "comma"; }

}  // namespace

CsvFile::CsvFile(std::string_view text, const Dataset& dataset,
                 const std::vector<std::string>& expected)
    : text_(text),
      separator_(dataset.separator != '\0' ? dataset.separator : find_separator(text)),
      mark_(dataset.decimal) {
  if (mark_ != '\0' && mark_ != '.' && mark_ != ',')
    fail("decimal must be a point or a comma, but is \"{}\"", mark_);
  if (std::string_view("\"\r\n").find(separator_) != std::string_view::npos)
    fail("the separator cannot be a quote or the end of a line");
  if (text.find('\0') != std::string_view::npos) fail("it is not text: save it as CSV in UTF-8");
  find_header(expected);
  for (size_t i = 0; i < names_.size(); ++i) by_name_.emplace(loosely(names_[i]), i);
}

size_t CsvFile::usual_width() const {
  std::map<size_t, std::pair<int, int>> counts;  // Rows with a number, and all rows.
  CsvRows rows(text_, separator_);
  for (int i = 0; i < kRowsToLookAt && rows.next(); ++i) {
    auto& [with_numbers, all] = counts[rows.cells().size()];
    with_numbers += std::ranges::any_of(rows.cells(), is_number) ? 1 : 0;
    ++all;
  }
  if (counts.empty()) fail("it has no rows");
  return std::max_element(counts.rbegin(), counts.rend(),
                          [](const auto& a, const auto& b) { return a.second < b.second; })
      ->first;
}

void CsvFile::find_header(const std::vector<std::string>& expected) {
  const size_t width = usual_width();
  std::set<std::string> known;
  for (const std::string& name : expected) {
    if (!is_number(name)) known.insert(loosely(name));
  }
  CsvRows rows(text_, separator_);
  for (int i = 0; i < kRowsToLookAt && rows.next(); ++i) {
    const std::vector<std::string_view>& cells = rows.cells();
    const auto filled = static_cast<size_t>(
        std::ranges::count_if(cells, [](std::string_view cell) { return !cell.empty(); }));
    const auto numbers = static_cast<size_t>(std::ranges::count_if(cells, is_number));
    const bool is_named = std::ranges::any_of(
        cells, [&](std::string_view cell) { return known.contains(loosely(cell)); });
    const bool is_data = 2 * numbers >= filled && !(i == 0 && counts_from_zero(cells));
    if (is_named ? filled < std::min<size_t>(width, 2)
                 : cells.size() < width || 2 * filled <= width) {
      if (is_data && numbers > 1) break;  // A row of data that lacks cells is not a title.
      continue;
    }
    if (!is_named && is_data) break;
    // The first candidate is the header, unless a later one has a known name.
    if (has_header_ && !is_named) continue;
    names_.assign(cells.begin(), cells.end());
    has_header_ = true;
    first_line_ = rows.line() + 1;
    if (is_named) return;
  }
  if (has_header_) return;
  first_line_ = rows.line();
  for (size_t i = 1; i <= width; ++i) names_.push_back(std::to_string(i));
}

std::optional<size_t> CsvFile::find(const std::string& name) const {
  const auto [first, end] = by_name_.equal_range(loosely(name));
  std::vector<size_t> found, exact;
  for (auto entry = first; entry != end; ++entry)
    (names_[entry->second] == name ? exact : found).push_back(entry->second);
  if (!exact.empty()) found = exact;
  if (found.size() > 1)
    fail("columns {} and {} are both called \"{}\"", found[0] + 1, found[1] + 1, name);
  return found.empty() ? std::nullopt : std::optional(found[0]);
}

size_t CsvFile::column(const std::string& name) const {
  if (const std::optional<size_t> found = find(name)) return *found;
  if (name == "first" || name == "last") return name == "first" ? 0 : names_.size() - 1;
  if (!has_header_) {
    fail("it has no header, and so no column \"{}\": give a number from 1 to {}, first or last",
         name, names_.size());
  }
  fail("it has no column \"{}\": its columns are {}", name, choices_for(name, names_));
}

void CsvFile::each_row(const std::function<bool(const Row&)>& visit) const {
  for (CsvRows rows(text_, separator_); rows.next();) {
    // Concatenated files repeat their header.
    if (rows.line() < first_line_ || (has_header_ && std::ranges::equal(rows.cells(), names_)))
      continue;
    if (rows.cells().size() > names_.size()) {
      fail("row {} has {} cells, but there are {} columns{}", rows.line(), rows.cells().size(),
           names_.size(),
           separator_ == ',' ? ". Each needs a name, and a cell with a comma needs quotes" : "");
    }
    if (!visit({rows.cells(), rows.line()})) return;
  }
}

void CsvFile::find_decimal_mark(const std::vector<size_t>& columns) {
  std::string doubt;
  each_row([&](const Row& row) {
    for (size_t i = 0; i < columns.size() && mark_ == '\0'; ++i) {
      const std::string_view cell = row[columns[i]];
      if (cell.find_first_of(".,") == std::string_view::npos) continue;
      const std::optional<double> point = number_in_cell(cell, '.'),
                                  comma = number_in_cell(cell, ',');
      if (point.has_value() != comma.has_value()) {
        mark_ = point ? '.' : ',';
        mark_reason_ = fmt::format("of {}", place(row.line, columns[i]));
      } else if (point && doubt.empty() &&
                 (separator_ == ';' || cell.find(',') != std::string_view::npos)) {
        doubt = fmt::format("{}: \"{}\" could be {} or {}", place(row.line, columns[i]), cell,
                            *point, *comma);
      }
    }
    return mark_ == '\0';
  });
  if (mark_ == '\0' && !doubt.empty())
    fail("{}: give the decimal mark, as --decimal . or --decimal ,", doubt);
  if (mark_ == '\0') mark_ = '.';
}

double CsvFile::number(const Row& row, size_t column) const {
  const std::string_view cell = row[column];
  if (const std::optional<double> value = number_in_cell(cell, mark_)) return *value;
  const std::string where = place(row.line, column);
  if (cell.empty()) fail("{}: it is empty, but needs a number", where);
  if (is_number(cell)) {
    fail("{}: \"{}\" does not go with the decimal {} {}", where, cell, name_of_mark(mark_),
         mark_reason_);
  }
  fail("{}: \"{}\" is not a finite number. Mend it, or leave the column out with --ignore", where,
       cell.substr(0, 80));
}

std::string CsvFile::place(int64_t line, size_t column) const {
  return has_header_ && !names_[column].empty()
             ? fmt::format("row {}, column \"{}\"", line, names_[column])
             : fmt::format("row {}, column {}", line, column + 1);
}

}  // namespace onnxgrad::data
