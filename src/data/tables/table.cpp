// Assigns a CSV file's columns to the model's inputs and labels, and decides whether the labels are
// class names, class numbers or regression targets.
#include "data/tables/table.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/fail.hpp"
#include "core/file_kinds.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "data/arrays/arrays.hpp"
#include "data/classes.hpp"
#include "data/tables/csv_dialect.hpp"

namespace onnxgrad::data {
namespace {

using Columns = std::vector<size_t>;

/// The columns that make up one array of a batch.
struct ColumnGroup {
  std::string key;
  Columns columns;
  Shape shape;  // Of one sample.
  DType dtype;
};

bool is_missing(std::string_view cell) {
  return cell.empty() || cell == "NA" || cell == "?" ||
         contains(std::array{"n/a", "#n/a", "nan", "null"}, lowercase(cell));
}

Columns label_columns(const CsvFile& csv_file, const Dataset& dataset, const Wanted& wanted) {
  Columns columns;
  for (const std::string& name : dataset.label) columns.push_back(csv_file.column(name));
  std::vector<std::string> usual = wanted.labels;
  usual.insert(usual.end(), {"label", "labels"});
  for (const std::string& name : usual) {
    if (const auto found = columns.empty() ? csv_file.find(name) : std::nullopt) return {*found};
  }
  if (columns.empty() && !wanted.labels.empty())
    fail("say which column holds the labels, with --label: there are {}",
         quoted_list(csv_file.names()));
  return columns;
}

/// The candidates for features: the named columns that are neither `taken` nor ignored. Unnamed
/// ones are a spreadsheet's margin, or the index that pandas writes.
Columns free_columns(const CsvFile& csv_file, const Dataset& dataset, Columns taken) {
  for (const std::string& name : dataset.ignore) taken.push_back(csv_file.column(name));
  const std::vector<std::string>& names = csv_file.names();
  Columns columns;
  for (size_t i = 0; i < names.size(); ++i) {
    if (!names[i].empty() && !contains(taken, i)) columns.push_back(i);
  }
  return columns;
}

/// Finds by name the columns that the model was trained on. Returns nothing if the `free` columns
/// are to be used by position instead.
Columns known_columns(const CsvFile& csv_file, const Dataset& dataset, const Wanted& wanted,
                      const Columns& free) {
  Columns columns;
  if (!csv_file.has_header()) return {};
  // Training may bring new columns, but not if a known one has moved, which would mix them up.
  bool has_moved = false;
  for (size_t i = 0; i < std::min(free.size(), wanted.preprocessing.columns.size()); ++i)
    has_moved =
        has_moved || csv_file.find(wanted.preprocessing.columns[i]).value_or(free[i]) != free[i];
  for (const std::string& name : wanted.preprocessing.columns) {
    const std::optional<size_t> found = csv_file.find(name);
    if (found && std::ranges::binary_search(free, *found)) {
      columns.push_back(*found);
    } else if ((wanted.is_training && !has_moved) || (found && !dataset.ignore.empty())) {
      return {};
    } else {
      fail("the model was trained on the column \"{}\", but this has {}", name,
           choices_for(name, csv_file.names()));
    }
  }
  return columns;
}

ColumnGroup block_for(const ValueInfo& input, const Columns& columns, const CsvFile& csv_file) {
  ColumnGroup block{
      input.name, columns, {}, input.dtype == DType::Undefined ? DType::Float32 : input.dtype};
  const int64_t count = std::ssize(columns);
  const std::vector<Dimension> sizes = input.shape.value_or(std::vector<Dimension>(2));
  for (size_t axis = 1; axis < sizes.size(); ++axis) {
    const auto* size = std::get_if<int64_t>(&sizes[axis]);
    block.shape.push_back(size != nullptr ? *size : 1);
  }
  check_shape(block.shape);
  for (size_t axis = 1; axis < sizes.size(); ++axis) {
    if (!std::holds_alternative<int64_t>(sizes[axis]) && element_count(block.shape) > 0)
      block.shape[axis - 1] = std::max<int64_t>(count / element_count(block.shape), 1);
  }
  if (element_count(block.shape) == count && count > 0) return block;
  std::vector<std::string> names;
  for (const size_t column : columns) names.push_back(csv_file.names()[column]);
  fail("input \"{}\" is {}, but there are {} columns for it: {}{}", input.name, to_string(input),
       count, quoted_list(names),
       count > element_count(block.shape) ? ". Leave some out with --ignore" : "");
}

std::vector<ColumnGroup> input_blocks(const CsvFile& csv_file, const Dataset& dataset,
                                      const Wanted& wanted, const Columns& labels,
                                      Preprocessing& preprocessing) {
  std::vector<ColumnGroup> blocks;
  if (wanted.inputs.size() != 1) {
    for (const ValueInfo& input : wanted.inputs)
      blocks.push_back(block_for(input, {csv_file.column(input.name)}, csv_file));
    return blocks;
  }
  const Columns free = free_columns(csv_file, dataset, labels);
  const Columns known = known_columns(csv_file, dataset, wanted, free);
  blocks.push_back(block_for(wanted.inputs[0], known.empty() ? free : known, csv_file));
  if (!known.empty() || !csv_file.has_header()) return blocks;
  preprocessing.columns.clear();
  for (const size_t column : free)
    preprocessing.columns.push_back(csv_file.names()[csv_file.column(csv_file.names()[column])]);
  return blocks;
}

/// Whether it is a number, perhaps with a currency or percent sign, such as "$12" or "4,5 %".
bool is_amount(std::string_view cell) {
  for (const std::string_view sign : {"$", "€", "£", "¥", "%"}) {
    if (cell.starts_with(sign)) cell.remove_prefix(sign.size());
    if (cell.ends_with(sign)) cell.remove_suffix(sign.size());
  }
  return is_number(trimmed(cell));
}

using FirstRows = std::map<std::string, int64_t, std::less<>>;

/// Refuses text labels that are unlikely to be classes: nearly unique values, a header that was
/// read as data, or a last row of totals.
void check_classes(const CsvFile& csv_file, size_t column, const FirstRows& names) {
  int64_t rows = 0, first_count = 0, last_line = 0;
  std::string first, last;
  csv_file.each_row([&](const CsvFile::Row& row) {
    last = composed(row[column]);
    last_line = row.line;
    if (rows++ == 0) first = last;
    first_count += last == first ? 1 : 0;
    return true;
  });
  if (rows >= 20 && 10 * std::ssize(names) > 8 * rows) {
    fail("{}: \"{}\" is no number, and no class either, since nearly each row has its own",
         csv_file.place(names.at(first), column), first);
  }
  if (!csv_file.has_header() && first_count == 1 && rows >= 5 * std::ssize(names)) {
    fail("{}: no other row has the class \"{}\". If this is the header, give that as --label",
         csv_file.place(names.at(first), column), first);
  }
  if (names.at(last) == last_line &&
      contains(std::array{"total", "totals", "sum"}, lowercase(last)))
    fail("{}: \"{}\" seems to be no sample: remove that row", csv_file.place(last_line, column),
         last);
}

/// The distinct labels and the first row of each, unless they are numbers.
FirstRows names_in_column(const CsvFile& csv_file, size_t column,
                          const std::vector<std::string>& classes) {
  const std::set<std::string> known(classes.begin(), classes.end());
  FirstRows names;
  int64_t rows = 0, numbers = 0, unknown = 0;
  csv_file.each_row([&](const CsvFile::Row& row) {
    const bool is_known = known.contains(composed(row[column]));
    if (!is_known && is_missing(row[column]))
      fail("{}: the label is missing: it is \"{}\"", csv_file.place(row.line, column), row[column]);
    ++rows;
    numbers += is_amount(row[column]) ? 1 : 0;
    unknown += is_known ? 0 : 1;
    return true;
  });
  // If most labels are numbers, the rest are mistakes, which parsing them as numbers reports.
  if (2 * numbers > rows && unknown > 0) return names;
  csv_file.each_row([&](const CsvFile::Row& row) {
    if (!is_utf8(row[column])) fail("{}: it is not UTF-8", csv_file.place(row.line, column));
    names.try_emplace(composed(row[column]), row.line);
    return true;
  });
  if (unknown > 0) check_classes(csv_file, column, names);
  return names;
}

/// Encodes class names as integer labels. Returns an undefined tensor if the labels are numbers.
Tensor named_labels(const CsvFile& csv_file, size_t column, const Wanted& wanted,
                    Preprocessing& preprocessing) {
  const auto first_rows = names_in_column(csv_file, column, wanted.preprocessing.classes);
  if (first_rows.empty()) return {};
  std::vector<std::string> names;
  std::map<std::string, std::string> spellings;
  const std::vector<std::string>& known = wanted.preprocessing.classes;
  for (const auto& [name, line] : first_rows) {
    const std::string& other = spellings.emplace(lowercase(name), name).first->second;
    if (other != name && name.size() > 1 && !(contains(known, name) && contains(known, other))) {
      fail("{}: \"{}\" differs only in case from \"{}\" in row {}: spell each class one way",
           csv_file.place(line, column), name, other, first_rows.at(other));
    }
    if (!wanted.is_training && !known.empty() && !contains(known, name))
      within(csv_file.place(line, column), [&, &name = name] { classes_for({name}, wanted); });
    names.push_back(name);
  }
  preprocessing.classes = classes_for(names, wanted);
  std::map<std::string_view, int64_t> numbers;
  const std::vector<int64_t> values = labels_of(preprocessing.classes);
  for (size_t i = 0; i < values.size(); ++i) numbers.emplace(preprocessing.classes[i], values[i]);
  std::vector<int64_t> labels;
  csv_file.each_row([&](const CsvFile::Row& row) {
    labels.push_back(numbers.at(composed(row[column])));
    return true;
  });
  return Tensor::from({std::ssize(labels)}, labels);
}

Tensor read_block(const CsvFile& csv_file, const ColumnGroup& block, int64_t rows) {
  Shape shape = block.shape;
  shape.insert(shape.begin(), rows);
  Tensor array(block.dtype, shape);
  const Shape width{std::ssize(block.columns)};
  const Tensor given(DType::Float64, width), kept(DType::Float64, width);
  int64_t done = 0;
  csv_file.each_row([&](const CsvFile::Row& row) {
    for (int64_t i = 0; i < width[0]; ++i)
      given.data<double>()[i] = csv_file.number(row, block.columns[i]);
    const Tensor target = array.view(width, {1}, done++ * width[0]);
    target.copy_from(given);
    kept.copy_from(target);
    for (int64_t i = 0; i < width[0]; ++i) {
      const double value = kept.data<double>()[i];
      if (is_float(block.dtype) ? std::isfinite(value) : value == given.data<double>()[i]) continue;
      fail("{}: {} does not fit {}", csv_file.place(row.line, block.columns[i]),
           row[block.columns[i]], block.dtype);
    }
    return true;
  });
  return array;
}

/// Reads numeric labels. Integers are classes, unless the model has one output and they look like
/// regression targets.
Tensor numeric_labels(const CsvFile& csv_file, const Columns& columns, int64_t rows,
                      const Wanted& wanted) {
  const bool is_single = columns.size() == 1;
  Tensor labels = read_block(
      csv_file, {"", columns, is_single ? Shape() : Shape{std::ssize(columns)}, DType::Float64},
      rows);
  const std::span values(labels.data<double>(), labels.size());
  const auto is_whole = [](double x) { return x == std::floor(x) && std::abs(x) < 0x1p31; };
  if (!is_single || !std::ranges::all_of(values, is_whole)) return labels;
  Tensor whole = labels.astype(DType::Int64);
  if (!renumbered_classes(whole, wanted).empty()) return whole;
  const std::vector<int64_t> own = class_values(wanted.preprocessing.classes);
  if (own.empty() && wanted.outputs == 1)
    return std::ranges::all_of(values, [](double x) { return x == 0 || x == 1; }) ? whole : labels;
  const int64_t* label = whole.data<int64_t>();
  csv_file.each_row([&](const CsvFile::Row& row) {
    if (!own.empty() && !contains(own, *label) && *label != wanted.ignore_index) {
      fail("{}: the label is {}, but the model's classes are {}",
           csv_file.place(row.line, columns[0]), *label, quoted_list(wanted.preprocessing.classes));
    }
    if (own.empty() && wanted.outputs && *label >= *wanted.outputs) {
      fail(
          "{}: the label is {}, but the model's classes are 0 to {}. For more, give it a new head, "
          "with --classes",
          csv_file.place(row.line, columns[0]), *label, *wanted.outputs - 1);
    }
    ++label;
    return true;
  });
  return whole;
}

}  // namespace

Samples open_table(const Dataset& dataset, const Wanted& wanted) {
  if (wanted.labels.size() > 1)
    fail("a CSV file gives one array of labels, but {} are needed", quoted_list(wanted.labels));
  const std::string bytes = InputFile(dataset.path).read_all();
  refuse_other_kinds(bytes, "a CSV file");
  std::vector<std::string> expected = dataset.label;
  if (expected.empty()) expected = {"label", "labels"};
  expected.insert(expected.end(), wanted.preprocessing.columns.begin(),
                  wanted.preprocessing.columns.end());
  std::string storage;
  CsvFile csv_file(decoded_text(bytes, storage), dataset, expected);

  Preprocessing preprocessing = wanted.preprocessing;
  const Columns labels = label_columns(csv_file, dataset, wanted);
  const std::vector<ColumnGroup> blocks =
      input_blocks(csv_file, dataset, wanted, labels, preprocessing);
  Columns numeric = labels;
  for (const ColumnGroup& block : blocks)
    numeric.insert(numeric.end(), block.columns.begin(), block.columns.end());
  int64_t rows = 0;
  csv_file.each_row([&](const CsvFile::Row& /*row*/) { return ++rows > 0; });
  if (rows == 0) fail("it has a header, but no rows under it");

  Tensors arrays;
  const Tensor named = labels.size() == 1 && !wanted.labels.empty()
                           ? named_labels(csv_file, labels[0], wanted, preprocessing)
                           : Tensor();
  if (blocks.empty())
    return {.count = rows, .preprocessing = named.defined() ? preprocessing : Preprocessing()};
  // Each number takes at least a byte, so more cells than bytes means that some are missing. Report
  // that before allocating arrays far larger than the file.
  if (static_cast<size_t>(rows) * (numeric.size() - labels.size()) > bytes.size()) {
    csv_file.each_row([&](const CsvFile::Row& row) {
      if (row.cells.size() < csv_file.names().size()) csv_file.number(row, row.cells.size());
      return true;
    });
  }
  csv_file.find_decimal_mark(numeric);
  for (const ColumnGroup& block : blocks) arrays[block.key] = read_block(csv_file, block, rows);
  for (const std::string& key : wanted.labels)
    arrays[key] = named.defined() ? named : numeric_labels(csv_file, labels, rows, wanted);
  Samples samples = samples_of({arrays}, wanted);
  samples.preprocessing = preprocessing;
  samples.kind = Samples::OfTable;
  samples.has_named_labels = named.defined();
  samples.summary = fmt::format("{} rows of {} columns", rows, numeric.size() - labels.size());
  if (named.defined()) samples.summary += ", in the classes " + quoted_list(preprocessing.classes);
  return samples;
}

}  // namespace onnxgrad::data
