// Text labels are checked for the signs of a wrong column, since any text could pass for a class.
#include "data/tables/table_labels.hpp"

#include <cmath>
#include <set>

#include "core/fail.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "data/classes.hpp"

namespace onnxgrad::data {
namespace {

/// Refuses nearly unique values, and a header that was read as data.
void check_classes(const CsvFile& file, size_t column, const std::vector<std::string>& names,
                   int64_t first_line) {
  const size_t distinct = std::set<std::string_view>(names.begin(), names.end()).size();
  if (names.size() >= 20 && 10 * distinct > 8 * names.size()) {
    fail("{}: \"{}\" is no number, and no class either, since nearly each row has its own",
         file.place(first_line, column), names[0]);
  }
  if (!file.has_header() && std::ranges::count(names, names[0]) == 1 &&
      names.size() >= 5 * distinct) {
    fail("{}: no other row has the class \"{}\". If this is the header, give that as --label",
         file.place(first_line, column), names[0]);
  }
}

}  // namespace

std::vector<std::string> usual_label_names(const Wanted& wanted) {
  std::vector<std::string> names = wanted.labels;
  names.insert(names.end(), {"label", "labels", "target"});
  std::erase_if(
      names, [&](const std::string& name) { return contains(wanted.preprocessing.columns, name); });
  return names;
}

Columns label_columns(const CsvFile& file, const Dataset& dataset, const Wanted& wanted) {
  Columns given, remembered;
  for (const std::string& name : wanted.preprocessing.label_columns) {
    if (const std::optional<size_t> found = file.find(name)) remembered.push_back(*found);
  }
  if (remembered.size() < wanted.preprocessing.label_columns.size()) remembered.clear();
  for (const std::string& name : dataset.label) {
    if (!wanted.labels.empty() || file.find(name) || wanted.preprocessing.columns.empty())
      given.push_back(file.column(name));
  }
  // The same columns in another order still belong to the same outputs.
  if (!given.empty()) return std::ranges::is_permutation(given, remembered) ? remembered : given;
  if (!remembered.empty()) return remembered;
  for (const std::string& name : usual_label_names(wanted)) {
    if (const std::optional<size_t> found = file.find(name)) return {*found};
  }
  if (!wanted.labels.empty())
    fail("say which column holds the labels, with --label: there are {}",
         quoted_list(file.names()));
  return {};
}

Tensor named_labels(const CsvFile& file, size_t column, const Wanted& wanted,
                    std::vector<std::string>& classes) {
  const std::set<std::string> known(wanted.preprocessing.classes.begin(),
                                    wanted.preprocessing.classes.end());
  std::vector<std::string> names;
  std::vector<int64_t> lines;
  size_t numbers = 0, unknown = 0;
  file.each_row([&](const CsvFile::Row& row) {
    if (!is_utf8(row[column])) fail("{}: it is not UTF-8", file.place(row.line, column));
    const bool is_known = known.contains(names.emplace_back(composed(row[column])));
    lines.push_back(row.line);
    // These two are as likely to be the names of classes.
    if (!is_known && is_gap(row[column]) && row[column] != "-" && lowercase(row[column]) != "none")
      fail("{}: the label is missing: it is \"{}\"", file.place(row.line, column), row[column]);
    numbers += is_number(row[column]) ? 1 : 0;
    unknown += is_known ? 0 : 1;
    return true;
  });
  // If most labels are numbers, the rest are mistakes, which parsing them as numbers reports.
  if (2 * numbers > names.size() && unknown > 0) return {};
  if (unknown > 0) check_classes(file, column, names, lines[0]);
  const NamedLabels named =
      label_by_name(names, wanted, [&](int64_t row) { return file.place(lines[row], column); });
  classes = named.classes;
  return named.labels();
}

Tensor as_classes_if_whole(const CsvFile& file, size_t column, const Tensor& labels,
                           const Wanted& wanted) {
  const std::span values(labels.data<double>(), labels.size());
  const auto is_whole = [](double x) { return x == std::floor(x) && std::abs(x) < 0x1p31; };
  if (!std::ranges::all_of(values, is_whole)) return labels;
  Tensor whole = labels.astype(DType::Int64);
  if (!renumbered_classes(whole, wanted).empty()) return whole;
  const std::vector<int64_t> own = class_values(wanted.preprocessing.classes);
  if (own.empty() && wanted.outputs == 1)
    return std::ranges::all_of(values, [](double x) { return x == 0 || x == 1; }) ? whole : labels;
  const int64_t* label = whole.data<int64_t>();
  file.each_row([&](const CsvFile::Row& row) {
    if (!own.empty() && !contains(own, *label) && *label != wanted.ignore_index) {
      fail("{}: the label is {}, but the model's classes are {}", file.place(row.line, column),
           *label, quoted_list(wanted.preprocessing.classes));
    }
    if (own.empty() && wanted.outputs && *label >= *wanted.outputs) {
      fail(
          "{}: the label is {}, but the model's classes are 0 to {}. For more, give it a new head, "
          "with --classes",
          file.place(row.line, column), *label, *wanted.outputs - 1);
    }
    ++label;
    return true;
  });
  return whole;
}

}  // namespace onnxgrad::data
