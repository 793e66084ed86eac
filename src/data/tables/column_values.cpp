// Cells as numbers, and the statistics of their columns.
#include "data/tables/column_values.hpp"

#include <cmath>
#include <unordered_map>

#include "core/convert.hpp"
#include "core/fail.hpp"
#include "core/interrupt.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "data/tables/dates.hpp"

namespace onnxgrad::data {
namespace {

/// Finds a cell among some texts: as it is, or else whatever its case.
class TextLookup {
 public:
  explicit TextLookup(const std::vector<std::string>& texts) {
    for (size_t i = 0; i < texts.size(); ++i) positions_.emplace(texts[i], i);
    for (size_t i = 0; i < texts.size(); ++i) positions_.emplace(folded(texts[i]), i);
  }
  std::optional<size_t> find(std::string_view cell) const {
    auto found = positions_.find(std::string(cell));
    if (found == positions_.end()) found = positions_.find(folded(cell));
    return found != positions_.end() ? std::optional(found->second) : std::nullopt;
  }

 private:
  std::unordered_map<std::string, size_t> positions_;
};

Tensor read_texts(const CsvFile& file, const ColumnGroup& group, const Shape& shape,
                  const std::vector<std::string>& known) {
  const TextLookup lookup(known);
  Tensor array(DType::Int64, shape);
  auto* code = array.data<int64_t>();
  file.each_row([&](const CsvFile::Row& row) {
    for (const size_t column : group.columns) {
      file.check_reaches(row, column);
      const std::optional<size_t> found = lookup.find(row[column]);
      *code++ = text_code(found ? known[*found] : is_gap(row[column]) ? "" : row[column]);
    }
    return true;
  });
  return array;
}

/// Other data may write its dates in another way than the model's training data did.
double date_at(const CsvFile& file, const CsvFile::Row& row, size_t column,
               const std::string& format) {
  if (const std::optional<double> day = date_in_cell(row[column], format)) return *day;
  const std::vector<std::string> formats = date_formats_of({row[column]});
  const auto is_year_first = [](const std::string& each) { return each.starts_with("%Y"); };
  const bool has_month_name = formats.size() == 1 && formats[0].find("%b") != std::string::npos;
  if (formats.size() == 1 && (is_year_first(formats[0]) || is_year_first(format) || has_month_name))
    return date_in_cell(row[column], formats[0]).value_or(NAN);
  fail("{}: \"{}\" is not a date of the form {}. Write it as in 2024-01-31",
       file.place(row.line, column), row[column].substr(0, 80), format);
}

/// Calls `visit(row, values)` with each row of an array, as doubles.
template <class Visit>
void each_array_row(const Tensor& array, const std::vector<int64_t>* rows, const Visit& visit) {
  const int64_t width = array.size() / array.shape()[0];
  std::vector<double> values(width);
  for (int64_t i = 0, count = rows != nullptr ? std::ssize(*rows) : array.shape()[0]; i < count;
       ++i) {
    const int64_t row = rows != nullptr ? (*rows)[i] : i;
    load_elements(array.dtype(), array.data<char>() + row * width * size_of(array.dtype()), 1,
                  width, values.data());
    visit(row, values);
  }
}

}  // namespace

Tensor read_columns(const CsvFile& file, const ColumnGroup& group, int64_t rows, bool takes_gaps,
                    const Wanted& wanted, std::vector<std::string>& notes) {
  Shape shape = group.shape;
  shape.insert(shape.begin(), rows);
  if (group.is_text) return read_texts(file, group, shape, wanted.texts);
  const int64_t width = std::ssize(group.columns);
  std::map<int64_t, TextLookup> categories;
  for (int64_t i = 0; i < std::ssize(group.encodings); ++i) {
    if (!group.encodings[i].categories.empty())
      categories.emplace(i, group.encodings[i].categories);
  }
  std::map<int64_t, std::pair<std::string, int64_t>>
      unknown;  // The first such cell, and their count.
  const auto value_at = [&](const CsvFile::Row& row, int64_t i) -> double {
    const size_t column = group.columns[i];
    const std::string_view cell = row[column];
    const bool holds_numbers = group.encodings.empty() || group.encodings[i].is_number();
    if (const auto number = holds_numbers ? number_in_cell(cell, file.mark()) : std::nullopt)
      return *number;
    if (takes_gaps && is_gap(cell)) {
      file.check_reaches(row, column);
      return NAN;
    }
    if (holds_numbers) {
      const std::string_view unit =
          group.encodings.empty() ? std::string_view() : group.encodings[i].unit;
      const std::optional<double> other =
          !unit.empty() && cell.ends_with(unit)
              ? number_in_cell(trimmed(cell.substr(0, cell.size() - unit.size())), file.mark())
              : flag_in_cell(cell);
      return other ? *other : file.number(row, column);
    }
    if (!categories.contains(i)) return date_at(file, row, column, group.encodings[i].date_format);
    if (const std::optional<size_t> found = categories.at(i).find(cell))
      return static_cast<double>(*found);
    if (unknown[i].second++ == 0)
      unknown[i].first =
          fmt::format("{}: \"{}\"", file.place(row.line, column), cell.substr(0, 80));
    return NAN;
  };
  Tensor array(group.dtype, shape);
  std::vector<double> given(width), kept(width);
  char* target = array.data<char>();
  file.each_row([&](const CsvFile::Row& row) {
    if (row.line % 4096 == 0) poll_interrupt();
    for (int64_t i = 0; i < width; ++i) given[i] = value_at(row, i);
    store_elements(given.data(), width, group.dtype, target, 1);
    load_elements(group.dtype, target, 1, width, kept.data());
    target += width * size_of(group.dtype);
    for (int64_t i = 0; i < width; ++i) {
      if (is_float(group.dtype) ? std::isfinite(kept[i]) || std::isnan(given[i])
                                : kept[i] == given[i])
        continue;
      fail("{}: {} does not fit {}", file.place(row.line, group.columns[i]), row[group.columns[i]],
           group.dtype);
    }
    return true;
  });
  for (const auto& [i, found] : unknown) {
    notes.push_back(fmt::format(
        "{} is not among the model's categories, and counts as missing{}", found.first,
        found.second > 1 ? fmt::format(", as do {} more such cells", found.second - 1) : ""));
  }
  return array;
}

void measure_columns(const Tensor& array, const std::vector<int64_t>& rows,
                     onnx::ColumnEncodings& encodings) {
  struct Sums {
    double count = 0, first = 0, sum = 0, squares = 0, least = INFINITY, most = -INFINITY;
    bool has_fractions = false;
  };
  std::vector<Sums> all(encodings.size());
  each_array_row(array, &rows, [&](int64_t /*row*/, const std::vector<double>& values) {
    for (size_t i = 0; i < all.size(); ++i) {
      Sums& own = all[i];
      const double x = values[i];
      if (std::isnan(x)) continue;
      if (own.count++ == 0) own.first = x;  // Sums of distances from it lose no digits.
      own.sum += x - own.first;
      own.squares += (x - own.first) * (x - own.first);
      own.least = std::min(own.least, x);
      own.most = std::max(own.most, x);
      own.has_fractions = own.has_fractions || x != std::floor(x);
    }
  });
  each_array_row(array, nullptr, [&](int64_t /*row*/, const std::vector<double>& values) {
    for (size_t i = 0; i < all.size(); ++i)
      encodings[i].has_gaps = encodings[i].has_gaps || std::isnan(values[i]);
  });
  for (size_t i = 0; i < all.size(); ++i) {
    const Sums& own = all[i];
    onnx::ColumnEncoding& encoding = encodings[i];
    if (own.count == 0 || !encoding.categories.empty()) continue;
    const double shift = own.sum / own.count;
    encoding.mean = own.first + shift;
    // The floor keeps an outlier within 16 deviations of the mean.
    encoding.deviation =
        std::max({std::sqrt(std::max(own.squares / own.count - shift * shift, 0.0)),
                  (own.most - encoding.mean) / 16, (encoding.mean - own.least) / 16});
    if (own.most == own.least) encoding.deviation = std::max(std::abs(encoding.mean), 1.0);
    for (const double period : {1.0, 7.0, 365.25}) {
      if (!encoding.date_format.empty() && own.most - own.least >= period &&
          (period > 1 || own.has_fractions))
        encoding.periods.push_back(period);
    }
  }
}

void fill_gaps(const Tensor& array, const onnx::ColumnEncodings& encodings) {
  const size_t bytes = size_of(array.dtype());
  each_array_row(array, nullptr, [&](int64_t row, const std::vector<double>& values) {
    for (size_t i = 0; i < values.size(); ++i) {
      if (!std::isnan(values[i])) continue;
      const double fill = encodings[i].categories.empty() ? encodings[i].mean : -1;
      store_elements(&fill, 1, array.dtype(),
                     array.data<char>() + (row * values.size() + i) * bytes, 1);
    }
  });
}

std::string row_text(const Tensor& array, int64_t row, const std::vector<std::string>& names,
                     const onnx::ColumnEncodings& encodings) {
  constexpr size_t kMostShown = 24;
  std::vector<std::string> cells;
  const std::vector<int64_t> rows{row};
  each_array_row(array, &rows, [&](int64_t /*row*/, const std::vector<double>& values) {
    for (size_t i = 0; i < std::min(values.size(), kMostShown); ++i) {
      const onnx::ColumnEncoding own = i < encodings.size() ? encodings[i] : onnx::ColumnEncoding();
      const double x = values[i];
      const std::string text = std::isnan(x) || (x < 0 && !own.categories.empty()) ? "?"
                               : own.is_number()        ? fmt::format("{:.6g}", x)
                               : own.categories.empty() ? date_text(x)
                                                        : own.categories[std::llround(x)];
      cells.push_back(i < names.size() ? fmt::format("{}: {}", names[i], text) : text);
    }
    if (values.size() > kMostShown) cells.emplace_back("...");
  });
  return fmt::format("{}", fmt::join(cells, ", "));
}

}  // namespace onnxgrad::data
