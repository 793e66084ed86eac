// A column whose first rows are all numbers is taken for numbers at once, so that a wide table is
// parsed only once. The distinct cells of the others are counted.
#include "data/tables/column_kinds.hpp"

#include <algorithm>
#include <unordered_map>

#include "core/fail.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "data/tables/dates.hpp"

namespace onnxgrad::data {
namespace {

constexpr int64_t kRowsOfFirstLook = 2000, kMostCategories = 1024;
/// So many distinct values are categories, however few rows each has.
constexpr int64_t kFewValues = 20;

struct CellCounts {
  void add(std::string_view cell, int64_t line) {
    if (is_gap(cell)) return;
    ++present;
    ++counts[std::string(cell)];
    if (present == 1) start = cell == "0" ? 0 : 1;
    counts_rows = counts_rows && cell == std::to_string(start + present - 1);
    if (first_text.empty() && !is_number(cell))
      std::tie(first_text, first_text_line) = std::pair(cell, line);
  }

  std::unordered_map<std::string, int64_t> counts{};
  int64_t present = 0, start = 0;
  bool counts_rows = true;  // They are 0, 1, 2 or 1, 2, 3 and so on.
  std::string first_text{};
  int64_t first_text_line = 0;
};

/// Sorted, each in its commonest spelling. Of very many, the rare ones are left out.
std::vector<std::string> categories_in(const CellCounts& cells) {
  struct Category {
    int64_t count = 0;
    std::pair<int64_t, std::string> spelling;
  };
  std::map<std::string, Category> by_key;
  for (const auto& [text, count] : cells.counts) {
    Category& own = by_key[folded(text)];
    own.count += count;
    own.spelling = std::max(own.spelling, {count, composed(text)});
  }
  std::vector<int64_t> counts;
  for (const auto& entry : by_key) counts.push_back(entry.second.count);
  std::ranges::sort(counts, std::greater<>());
  const int64_t too_rare = std::ssize(counts) > kMostCategories ? counts[kMostCategories] : 0;
  std::vector<std::string> names;
  for (const auto& entry : by_key) {
    if (entry.second.count > too_rare) names.push_back(entry.second.spelling.second);
  }
  return names;
}

/// Whether nearly all are numbers with a unit. `unit` is set if all have the same.
bool are_measures(const std::vector<std::string_view>& texts, std::string& unit) {
  std::map<std::string_view, size_t> units;
  size_t count = 0;
  for (const std::string_view text : texts) {
    const size_t end = std::min(text.find_first_not_of("+-0123456789., "), text.size());
    if (!is_number(trimmed(text.substr(0, end))) || text.size() - end > 8 ||
        text.find_first_of("0123456789", end) < text.size() - 1)
      continue;
    ++units[text.substr(end)];
    ++count;
  }
  if (units.size() == 1 && count == texts.size()) unit = units.begin()->first;
  return count == texts.size() && units.size() == 1
             ? texts.size() > 2
             : std::ssize(texts) > kFewValues && units.size() <= 3 &&
                   10 * count >= 9 * texts.size();
}

ColumnKind::Kind kind_of_cells(const CellCounts& cells, bool has_id_name,
                               onnx::ColumnEncoding& encoding) {
  const int64_t distinct = std::ssize(cells.counts);
  if (distinct == 0) return ColumnKind::Empty;
  std::vector<std::string_view> texts;
  int64_t numbers = 0, rarest = cells.present, dates = 0;
  for (const auto& [text, count] : cells.counts) {
    if (is_number(text)) {
      numbers += count;
    } else {
      texts.push_back(text);
      rarest = std::min(rarest, count);
    }
  }
  std::ranges::sort(texts);
  const bool is_unique = 10 * distinct >= 9 * cells.present;
  if (texts.empty()) {
    return (has_id_name && is_unique && distinct > 2) ||
                   (cells.counts_rows && distinct > kFewValues)
               ? ColumnKind::Ids
               : ColumnKind::Numbers;
  }
  if (std::ranges::all_of(texts,
                          [](std::string_view text) { return flag_in_cell(text).has_value(); }) &&
      distinct - std::ssize(texts) <= 4)
    return ColumnKind::Numbers;
  const std::vector<std::string> formats = date_formats_of(texts);
  if (formats.size() == 1) encoding.date_format = formats[0];
  // Among dates or numbers, a few other cells are mistakes, which reading them reports.
  const int64_t tried = std::min(std::ssize(texts), kFewValues);
  for (int64_t i = 0; formats.empty() && i < tried; ++i) {
    const std::vector<std::string> own = date_formats_of({texts[i * std::ssize(texts) / tried]});
    dates += own.empty() ? 0 : 1;
    if (!own.empty() && (own.size() == 1 || encoding.date_format.empty()))
      encoding.date_format = own[0];
  }
  if (2 * numbers < cells.present && (!formats.empty() || 4 * dates > 3 * tried))
    return ColumnKind::Dates;
  encoding.date_format.clear();
  if (!has_id_name && are_measures(texts, encoding.unit)) return ColumnKind::Numbers;
  encoding.unit.clear();
  const bool are_levels = distinct <= kFewValues && rarest >= 3;  // Such as 0, 1, 2 and "3+".
  const bool are_codes = std::ssize(texts) > kFewValues && 5 * std::ssize(texts) > distinct;
  if (2 * numbers >= cells.present && !are_levels && !are_codes) return ColumnKind::Numbers;
  if (has_id_name && is_unique) return ColumnKind::Ids;
  if (2 * distinct > cells.present && distinct > kFewValues) return ColumnKind::FreeText;
  encoding.categories = categories_in(cells);
  return encoding.categories.empty() ? ColumnKind::FreeText : ColumnKind::Categories;
}

}  // namespace

bool is_id_name(std::string_view name) {
  const std::string lower = lowercase(name), loose = loosely(name);
  const auto has_word = [&](const char* separator) {
    return lower.ends_with(separator + std::string("id")) ||
           lower.starts_with(std::string("id") + separator);
  };
  return contains(std::array{"id", "index", "idx", "row", "rowid", "rownumber", "rownames", "#",
                             "no.", "uuid", "key", "unnamed:0"},
                  loose) ||
         name.ends_with("Id") ||
         (name.ends_with("ID") && name.size() > 2 && name.end()[-3] >= 'a') ||
         std::ranges::any_of(std::array{"_", " ", "-", "."}, has_word);
}

std::vector<ColumnKind> kinds_of_columns(const CsvFile& file, const Columns& columns) {
  std::vector<uint8_t> has_number(file.names().size()), has_text = has_number;
  int64_t rows = 0;
  CellCounts first;  // An id that lacks the name of one comes first.
  file.each_row([&](const CsvFile::Row& row) {
    first.add(row[0], row.line);
    for (size_t i = 0; i < row.cells.size(); ++i) {
      if (has_text[i] != 0) continue;
      if (is_number(row[i])) {
        has_number[i] = 1;
      } else if (!is_gap(row[i])) {
        has_text[i] = 1;
      }
    }
    return ++rows < kRowsOfFirstLook;
  });
  std::vector<std::pair<size_t, CellCounts>> counted;
  for (const size_t column : columns) {
    if (has_text[column] != 0 || has_number[column] == 0 || (column == 0 && first.counts_rows) ||
        is_id_name(file.names()[column]))
      counted.emplace_back(column, CellCounts{.counts_rows = column == 0});
  }
  file.each_row([&](const CsvFile::Row& row) {
    for (auto& [column, cells] : counted) cells.add(row[column], row.line);
    return !counted.empty();
  });
  std::vector<ColumnKind> kinds(file.names().size());
  for (const auto& [column, cells] : counted) {
    ColumnKind& own = kinds[column];
    own.kind = kind_of_cells(cells, is_id_name(file.names()[column]), own.encoding);
    if (!cells.first_text.empty())
      own.example = fmt::format("{}: \"{}\"", file.place(cells.first_text_line, column),
                                cells.first_text.substr(0, 80));
  }
  return kinds;
}

}  // namespace onnxgrad::data
