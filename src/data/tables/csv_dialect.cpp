// Heuristics that find the header row, below any title lines, and the decimal mark.
#include "data/tables/csv_dialect.hpp"

#include <algorithm>
#include <set>
#include <span>

#include "core/fail.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "data/images/image_files.hpp"

namespace onnxgrad::data {
namespace {

constexpr int kRowsToLookAt = 200;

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

std::set<std::string> loose_names(const std::vector<std::string>& names) {
  std::set<std::string> loose;
  for (const std::string& name : names) {
    if (!is_number(name)) loose.insert(loosely(name));
  }
  return loose;
}

bool are_numbers(const std::vector<std::string>& cells) {
  return !cells.empty() && std::ranges::all_of(cells, is_number);
}

const char* name_of_mark(char mark) { return mark == '.' ? "point" : "comma"; }

}  // namespace

std::string loosely(std::string_view name) {
  std::string loose = lowercase(composed(name));
  std::erase_if(loose, [](char c) { return c == ' ' || c == '_' || c == '-' || c == '\n'; });
  return loose;
}

char separator_by_header(std::string_view text, const std::vector<std::string>& names) {
  const std::set<std::string> known = loose_names(names);
  char best = '\0';
  int64_t most = 0;
  for (const char separator : {',', '\t', ';', '|'}) {
    try {
      CsvRows rows(text, separator);
      for (int i = 0; i < 8 && rows.next(); ++i) {
        const int64_t found = std::ranges::count_if(
            rows.cells(), [&](std::string_view cell) { return known.contains(loosely(cell)); });
        if (found > most) std::tie(best, most) = std::pair(separator, found);
      }
    } catch (const Error&) {
      continue;  // Its quotes make no sense under this separator.
    }
  }
  return best;
}

CsvFile::CsvFile(std::string_view text, const Dataset& dataset,
                 const std::vector<std::string>& expected)
    : text_(text),
      separator_(dataset.table ? ',' : dataset.separator),
      mark_(dataset.table ? '.' : dataset.decimal) {
  if (separator_ == '\0') separator_ = separator_by_header(text, expected);
  if (separator_ == '\0') separator_ = find_separator(text);
  if (mark_ != '\0' && mark_ != '.' && mark_ != ',')
    fail("decimal must be a point or a comma, but is \"{}\"", mark_);
  if (std::string_view("\"\r\n").find(separator_) != std::string_view::npos)
    fail("the separator cannot be a quote or the end of a line");
  if (text.find('\0') != std::string_view::npos) fail("it is not text: save it as CSV in UTF-8");
  if (CsvRows rows(text_, separator_); dataset.table && rows.next()) {
    take_header(rows);
  } else {
    find_header(expected);
    if (has_header_) skip_units();
  }
  for (size_t i = 0; i < names_.size(); ++i) by_name_.emplace(loosely(names_[i]), i);
}

size_t CsvFile::usual_width() const {
  // By the number of cells: the rows with a number, all rows, and the last column that is filled.
  std::map<size_t, std::array<size_t, 3>> counts;
  CsvRows rows(text_, separator_);
  for (int i = 0; i < kRowsToLookAt && rows.next(); ++i) {
    auto& [with_numbers, all, filled] = counts[rows.width()];
    with_numbers += std::ranges::any_of(rows.cells(), is_number) ? 1 : 0;
    ++all;
    filled = std::max(filled, rows.cells().size());
  }
  if (counts.empty()) fail("it has no rows");
  return std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; })
      ->second[2];
}

std::vector<std::vector<std::string>> CsvFile::columns_below(const CsvRows& above) const {
  constexpr int kRows = 20;
  std::vector<std::vector<std::string>> columns(above.cells().size());
  CsvRows rows = above;
  for (int count = 0; count < kRows && rows.next(); ++count) {
    for (size_t i = 0; i < std::min(columns.size(), rows.cells().size()); ++i) {
      if (!is_gap(rows.cells()[i])) columns[i].emplace_back(rows.cells()[i]);
    }
  }
  return columns;
}

bool CsvFile::is_like_rows_below(const CsvRows& rows) const {
  const auto columns = columns_below(rows);
  size_t alike = 0, repeated = 0;
  for (size_t i = 0; i < columns.size(); ++i) {
    const std::string_view cell = rows.cells()[i];
    alike += is_number(cell) || contains(columns[i], cell) ? 1 : 0;
    repeated += !is_number(cell) && contains(columns[i], cell) ? 1 : 0;
    // A name over a column of numbers is the surest sign of a header.
    if (!is_gap(cell) && !is_number(cell) && are_numbers(columns[i])) return false;
    if (is_image_name(cell)) return true;
  }
  return 2 * alike > columns.size() && repeated > 0;
}

void CsvFile::take_header(const CsvRows& rows) {
  names_.assign(rows.cells().begin(), rows.cells().end());
  has_header_ = true;
  first_line_ = rows.line() + 1;
}

void CsvFile::skip_units() {
  CsvRows rows(text_, separator_);
  while (rows.next() && rows.line() < first_line_) {
  }
  if (std::ranges::any_of(rows.cells(), is_number)) return;
  const auto columns = columns_below(rows);
  size_t units = 0, others = 0;
  for (size_t i = 0; i < columns.size(); ++i) {
    const std::string_view cell = rows.cells()[i];
    if (is_gap(cell)) continue;
    ++(are_numbers(columns[i]) ? units : others);
    if (contains(columns[i], cell)) return;
  }
  // One word among numbers, beside other texts, is more likely a mistake in a row of data.
  if (units > (others > 0 ? 1 : 0)) first_line_ = rows.line() + 1;
}

void CsvFile::find_header(const std::vector<std::string>& expected) {
  const size_t width = usual_width();
  const std::set<std::string> known = loose_names(expected);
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
    if (!is_named && (is_data || is_like_rows_below(rows))) break;
    // The first candidate is the header, unless a later one has a known name.
    if (has_header_ && !is_named) continue;
    take_header(rows);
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
    if (!visit({rows.cells(), rows.line(), rows.width()})) return;
  }
}

void CsvFile::check_reaches(const Row& row, size_t column) const {
  if (row.width <= column)
    fail("{}: the row ends before it, with {} of {} cells", place(row.line, row.width), row.width,
         names_.size());
}

void CsvFile::find_decimal_mark(const std::vector<size_t>& columns) {
  std::string doubt;
  each_row([&](const Row& row) {
    for (size_t i = 0; i < columns.size() && mark_ == '\0'; ++i) {
      std::string_view cell = row[columns[i]];
      // A unit may follow.
      if (cell.size() > 2 && cell.back() > '9')
        cell = trimmed(cell.substr(0, cell.find_first_not_of("+-0123456789., ")));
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
