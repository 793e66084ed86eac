// Reads a table: its labels, the columns for each input, and then its rows or windows as samples.
#include "data/tables/table.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/fail.hpp"
#include "core/file_kinds.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "data/arrays/arrays.hpp"
#include "data/loader.hpp"
#include "data/tables/column_choice.hpp"
#include "data/tables/dates.hpp"
#include "data/tables/table_labels.hpp"

namespace onnxgrad::data {
namespace {

/// Counts the rows, and refuses a last one that sums up the others.
int64_t count_rows(const CsvFile& file) {
  int64_t rows = 0, summaries = 0;
  std::string last;
  file.each_row([&](const CsvFile::Row& row) {
    ++rows;
    last.clear();
    // Such a word stands at the start of its row, or in the labels' column at the end.
    for (const size_t column : {size_t{0}, size_t{1}, file.names().size() - 1}) {
      if (row[column].size() > 12 || row[column].empty() || row[column][0] < 'A' ||
          !contains(
              std::array{"total", "totals", "total:", "grand total", "sum", "average", "mean"},
              lowercase(row[column])))
        continue;
      last = fmt::format("{}: \"{}\"", file.place(row.line, column), row[column]);
    }
    summaries += last.empty() ? 0 : 1;
    return true;
  });
  if (rows == 0) fail("it has a header, but no rows under it");
  if (summaries == 1 && rows > 2 && !last.empty())
    fail("{} seems to be no sample: remove that row", last);
  return rows;
}

class TableReader {
 public:
  TableReader(CsvFile& file, const Dataset& dataset, const Wanted& wanted)
      : file_(file),
        dataset_(dataset),
        wanted_(wanted),
        label_columns_(label_columns(file, dataset, wanted)),
        preprocessing_(wanted.preprocessing) {}

  Samples read(size_t bytes) {
    rows_ = count_rows(file_);
    if (!wanted_.inputs.empty()) choice_ = choose_columns(file_, dataset_, wanted_, label_columns_);
    if (label_columns_.size() == 1 && !wanted_.labels.empty() && wanted_.task != "regression")
      labels_ = named_labels(file_, label_columns_[0], wanted_, preprocessing_.classes);
    const bool has_names = labels_.defined();
    if (wanted_.inputs.empty()) {
      return {.count = rows_,
              .task = wanted_.task,
              .quantities = wanted_.task == "regression" ? std::ssize(label_columns_) : 0,
              .preprocessing = has_names ? preprocessing_ : Preprocessing()};
    }
    find_decimal_mark(bytes);
    if (!has_names && !wanted_.labels.empty()) read_numeric_labels();
    if (!wanted_.labels.empty()) preprocessing_.label_columns = names_of(label_columns_);
    if (choice_.is_new) {
      preprocessing_.columns = names_of(choice_.groups[0].columns);
      preprocessing_.encodings.clear();
    }
    Samples samples = choice_.window ? read_windows(*choice_.window) : read_rows();
    samples.preprocessing = preprocessing_;
    samples.kind = Samples::OfTable;
    samples.has_named_labels = has_names;
    samples.notes = notes_;
    if (has_names) samples.summary += ", in the classes " + quoted_list(preprocessing_.classes);
    if (!choice_.left_out.empty())
      samples.summary += fmt::format(". Left out: {}", fmt::join(choice_.left_out, ", "));
    return samples;
  }

 private:
  std::vector<std::string> names_of(const Columns& columns) const {
    std::vector<std::string> names;
    for (const size_t column : columns)
      names.push_back(file_.names()[file_.column(file_.names()[column])]);
    return names;
  }

  void find_decimal_mark(size_t bytes) {
    Columns numeric = labels_.defined() ? Columns() : label_columns_;
    for (const ColumnGroup& group : choice_.groups) {
      for (size_t i = 0; i < group.columns.size() && !group.is_text; ++i) {
        if (group.encodings.empty() || group.encodings[i].is_number())
          numeric.push_back(group.columns[i]);
      }
    }
    // Each cell takes at least a byte, so with more cells than bytes some rows end early. Report
    // that before allocating arrays far larger than the file.
    if (static_cast<size_t>(rows_) * numeric.size() > bytes) {
      file_.each_row([&](const CsvFile::Row& row) {
        for (const size_t column : numeric) file_.check_reaches(row, column);
        return true;
      });
    }
    file_.find_decimal_mark(numeric);
  }

  bool is_forecast() const {
    return choice_.window && !label_columns_.empty() &&
           contains(choice_.groups[0].columns, label_columns_[0]);
  }

  void read_numeric_labels() {
    const int64_t count = std::ssize(label_columns_);
    labels_ = read_columns(
        file_, {"", label_columns_, count == 1 ? Shape() : Shape{count}, DType::Float64}, rows_,
        false, wanted_, notes_);
    const std::span values(labels_.data<double>(), labels_.size());
    const bool are_flags = std::ranges::all_of(values, [](double x) { return x == 0 || x == 1; });
    if (wanted_.task == "regression" ||
        (is_forecast() &&
         std::ranges::max(values) >= static_cast<double>(wanted_.outputs.value_or(1)) &&
         !are_flags))
      return;
    if (count == 1) {
      labels_ = as_classes_if_whole(file_, label_columns_[0], labels_, wanted_);
    } else if (are_flags && file_.has_header() && wanted_.outputs == count) {
      preprocessing_.classes = names_of(label_columns_);
    }
  }

  /// Each row's date, if a column has them without gaps.
  std::vector<double> read_dates() {
    if (!choice_.dates || choice_.date_format.empty()) return {};
    std::vector<double> days;
    file_.each_row([&](const CsvFile::Row& row) {
      const std::optional<double> day = date_in_cell(row[*choice_.dates], choice_.date_format);
      if (!day && choice_.window)
        fail("{}: \"{}\" is not a date, but each step of a series needs one",
             file_.place(row.line, *choice_.dates), row[*choice_.dates]);
      days.push_back(day.value_or(NAN));
      return day.has_value();
    });
    return std::isnan(days.back()) ? std::vector<double>() : days;
  }

  std::function<std::string(int64_t)> ids() const {
    if (!choice_.ids || !wanted_.labels.empty()) return {};
    const auto all = std::make_shared<std::vector<std::string>>();
    file_.each_row([&](const CsvFile::Row& row) {
      all->emplace_back(row[*choice_.ids]);
      return true;
    });
    return [all](int64_t row) { return (*all)[row]; };
  }

  Samples read_rows() {
    constexpr int64_t kFewestInOrder = 20;
    const std::vector<double> days = wanted_.split ? read_dates() : std::vector<double>();
    const bool changes = std::ssize(days) >= kFewestInOrder && days.front() != days.back();
    const int order = !changes                                         ? 0
                      : std::ranges::is_sorted(days)                   ? 1
                      : std::ranges::is_sorted(days, std::greater<>()) ? -1
                                                                       : 0;
    Tensors arrays;
    size_t columns = 0;
    for (const ColumnGroup& group : choice_.groups) {
      columns += group.columns.size();
      const bool can_encode = choice_.groups.size() == 1 && is_float(group.dtype) &&
                              !group.is_text && !wanted_.takes_nan;
      const bool measures =
          can_encode && wanted_.is_training && (choice_.is_new || group.encodings.empty());
      const bool fills = can_encode && (measures || (!choice_.is_new && !group.encodings.empty()));
      const Tensor array = arrays[group.key] =
          read_columns(file_, group, rows_, fills || (wanted_.takes_nan && is_float(group.dtype)),
                       wanted_, notes_);
      if (measures) {
        Loader training(Samples{.count = rows_, .time_order = order});
        if (wanted_.split) training.split_off(*wanted_.split);
        (preprocessing_.encodings = group.encodings).resize(group.columns.size());
        measure_columns(array, training.rows(), preprocessing_.encodings);
      }
      if (fills) fill_gaps(array, preprocessing_.encodings);
    }
    const Tensor first = arrays.at(choice_.groups[0].key);
    for (const std::string& key : wanted_.labels) arrays[key] = labels_;
    Samples samples = samples_of({arrays}, wanted_);
    samples.time_order = order;
    samples.name_of = ids();
    if (choice_.groups.size() == 1 && !choice_.groups[0].is_text) {
      samples.text_of = [first, known = preprocessing_](int64_t row) {
        return row_text(first, row, known.columns, known.encodings);
      };
    }
    samples.summary = fmt::format("{} rows of {} columns{}", rows_, columns, kinds_text());
    return samples;
  }

  /// Such as " (2 of categories, 1 with gaps)".
  std::string kinds_text() const {
    const onnx::ColumnEncodings& all = preprocessing_.encodings;
    std::vector<std::string> parts;
    const auto add = [&](const char* words, const auto& holds) {
      if (const int64_t count = std::ranges::count_if(all, holds); count > 0)
        parts.push_back(fmt::format("{} {}", count, words));
    };
    add("of categories", [](const auto& each) { return !each.categories.empty(); });
    add("of dates", [](const auto& each) { return !each.date_format.empty(); });
    add("with gaps", &onnx::ColumnEncoding::has_gaps);
    return parts.empty() ? "" : fmt::format(" ({})", fmt::join(parts, ", "));
  }

  Samples read_windows(WindowShape shape) {
    const std::vector<double> days = read_dates();
    std::vector<int64_t> order(rows_);
    std::iota(order.begin(), order.end(), 0);
    if (!days.empty()) std::ranges::stable_sort(order, {}, [&](int64_t row) { return days[row]; });
    // The hour at which clocks go back comes twice, but several series in one table repeat each
    // date.
    int64_t repeats = 0;
    for (size_t i = 1; i < days.size(); ++i)
      repeats += days[order[i]] == days[order[i - 1]] ? 1 : 0;
    if (20 * repeats > rows_)
      fail("{} of the dates in \"{}\" come again, but a series has one row for each", repeats,
           file_.names()[*choice_.dates]);
    const ColumnGroup& group = choice_.groups[0];
    const Tensor values = read_columns(file_, group, rows_, true, wanted_, notes_);
    // Empty rows at the end only give the dates that are to come.
    const auto is_empty = [&](int64_t row) {
      return std::ranges::all_of(picked_rows(values, {&row, 1}).to_vector<double>(),
                                 [](double x) { return std::isnan(x); });
    };
    std::span<const int64_t> known = order;
    while (known.size() > 1 && is_empty(known.back())) known = known.first(known.size() - 1);
    Series series{picked_rows(values, known),
                  labels_.defined() ? picked_rows(labels_, known) : labels_};
    carry_forward(series.values);
    const int64_t labels = std::ssize(label_columns_);
    if (is_forecast())
      series.horizon = labels_.dtype() == DType::Float64
                           ? std::max<int64_t>(wanted_.outputs.value_or(labels) / labels, 1)
                           : 1;
    preprocessing_.window = {shape.steps};
    preprocessing_.encodings = group.encodings;
    Samples samples = windows_of(series, shape, wanted_);
    // A window goes by the row that it answers for.
    const bool looks_ahead = !preprocessing_.label_columns.empty() &&
                             contains(preprocessing_.columns, preprocessing_.label_columns[0]);
    samples.name_of = [days, order, offset = shape.steps - (looks_ahead ? 0 : 1)](int64_t window) {
      const size_t row = window + offset;
      return days.empty()        ? std::to_string(row + 1)
             : row < days.size() ? date_text(days[order[row]])
                                 : "after " + date_text(days[order.back()]);
    };
    samples.summary =
        fmt::format("a series of {} rows of {} columns, in {} windows of {}, each for {}", rows_,
                    group.columns.size(), samples.count, shape.steps,
                    series.horizon == 0   ? "the label of its last row"
                    : series.horizon == 1 ? "the next row"
                                          : fmt::format("the next {} rows", series.horizon));
    return samples;
  }

  CsvFile& file_;
  const Dataset& dataset_;
  const Wanted& wanted_;
  Columns label_columns_;
  Preprocessing preprocessing_;
  ColumnChoice choice_;
  int64_t rows_ = 0;
  Tensor labels_;
  std::vector<std::string> notes_;
};

}  // namespace

Samples open_table(const Dataset& dataset, const Wanted& wanted) {
  if (wanted.labels.size() > 1)
    fail("a CSV file gives one array of labels, but {} are needed", quoted_list(wanted.labels));
  const std::string own = dataset.table ? "" : InputFile(dataset.path).read_all();
  const std::string& bytes = dataset.table ? *dataset.table : own;
  if (!dataset.table) refuse_other_kinds(bytes, "a CSV file");
  std::vector<std::string> expected =
      dataset.label.empty() ? usual_label_names(wanted) : dataset.label;
  for (const auto* names : {&wanted.preprocessing.columns, &wanted.preprocessing.label_columns})
    expected.insert(expected.end(), names->begin(), names->end());
  std::string storage;
  CsvFile file(decoded_text(bytes, storage), dataset, expected);
  return TableReader(file, dataset, wanted).read(bytes.size());
}

}  // namespace onnxgrad::data
