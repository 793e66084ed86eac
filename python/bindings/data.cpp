// Turns what Python programs call data into the library's: arrays by name, (X, y), a DataFrame, or
// an iterable of batches, such as a DataLoader.
#include <fmt/compile.h>

#include "bindings.hpp"
#include "core/fail.hpp"
#include "core/shape.hpp"

namespace onnxgrad::python {
namespace {

using Names = std::vector<std::string>;

bool is_frame(nb::handle object) {
  return nb::hasattr(object, "columns") && nb::hasattr(object, "to_numpy");
}

/// An array, a tensor, or a column of a DataFrame.
bool is_array(nb::handle object) {
  return !is_frame(object) &&
         (nb::hasattr(object, "__array__") || nb::hasattr(object, "__dlpack__"));
}

bool is_mapping(nb::handle object) {
  return nb::hasattr(object, "keys") && !is_frame(object) && !is_array(object);
}

/// pandas keeps the dates of a series in the index.
bool has_dates(nb::handle table) {
  return kind_of(nb::getattr(table, "index", nb::none())).ends_with("DatetimeIndex");
}

nb::object as_numpy(nb::handle object) {
  return nb::module_::import_("numpy").attr("asarray")(object);
}

bool holds_numbers(nb::handle array) {
  return std::string_view("biuf").find(nb::cast<char>(array.attr("dtype").attr("kind"))) !=
         std::string_view::npos;
}

/// Gathers columns, and writes them as CSV, so that one reader serves files and frames alike.
/// Numbers are written with all their digits.
class CsvWriter {
 public:
  /// Returns the names that its columns get. One without names of its own is called `prefix`.
  Names add(nb::handle table, const std::string& prefix) {
    const size_t first = columns_.size();
    added_.clear();
    if (is_frame(table)) {
      if (const nb::object index = nb::getattr(table, "index", nb::none());
          first == 0 && has_dates(table))
        add_column(index.attr("name").is_none() ? "date" : nb::str(index.attr("name")).c_str(),
                   index);
      for (const nb::handle name : table.attr("columns"))
        add_column(
            nb::isinstance<nb::str>(name) ? nb::str(name).c_str() : prefix + nb::str(name).c_str(),
            table[name]);
    } else if (const nb::object array = as_numpy(table); nb::cast<int>(array.attr("ndim")) == 1) {
      const nb::object name = nb::getattr(table, "name", nb::none());
      add_column(nb::isinstance<nb::str>(name) ? nb::cast<std::string>(name) : prefix, table);
    } else {
      const nb::object columns = array.attr("reshape")(nb::len(array), -1).attr("T");
      for (const nb::handle column : columns)
        add_column(fmt::format("{}{}", prefix, added_.size()), column);
    }
    return added_;
  }

  std::string text() const {
    std::string all;
    for (const std::string& name : names_) add_quoted(all, name);
    for (size_t row = 0; row < rows_; ++row) {
      all.back() = '\n';
      for (const Column& column : columns_) {
        if (column.numbers.empty()) {
          add_quoted(all, column.texts[row]);
          continue;
        }
        fmt::format_to(std::back_inserter(all), FMT_COMPILE("{},"), column.numbers[row]);
      }
    }
    if (!all.empty()) all.back() = '\n';
    return all;
  }

 private:
  struct Column {
    std::vector<double> numbers;
    Names texts;
    bool operator==(const Column&) const = default;
  };

  static void add_quoted(std::string& all, const std::string& text) {
    all += '"';
    for (const char letter : text) all.append(letter == '"' ? 2 : 1, letter);
    all += "\",";
  }

  void add_column(const std::string& name, nb::handle values) {
    const nb::object array = as_numpy(values);
    if (nb::cast<int>(array.attr("ndim")) != 1) fail("several columns are called \"{}\"", name);
    if (!columns_.empty() && nb::len(array) != rows_)
      fail("\"{}\" has {} rows, but \"{}\" has {}", names_[0], rows_, name, nb::len(array));
    rows_ = nb::len(array);
    Column column = column_of(array, name);
    // A label that was left among the features is one column, and so no feature.
    const auto same = std::ranges::find(names_, name);
    if (same != names_.end() && columns_[same - names_.begin()] == column)
      return added_.push_back(name);
    added_.push_back(names_.emplace_back(same != names_.end() ? name + " (label)" : name));
    columns_.push_back(std::move(column));
  }

  static Column column_of(nb::handle array, const std::string& name) {
    if (holds_numbers(array)) return {to_tensor(array, name).to_vector<double>(), {}};
    Column column;
    const bool is_dates = nb::cast<char>(array.attr("dtype").attr("kind")) == 'M';
    for (const nb::handle cell :
         (is_dates ? array.attr("astype")("datetime64[s]").attr("astype")("str") : array)
             .attr("tolist")()) {
      const nb::object own = nb::hasattr(cell, "tolist") ? cell.attr("tolist")() : nb::borrow(cell);
      const bool is_json = nb::isinstance<nb::list>(own) || nb::isinstance<nb::tuple>(own);
      column.texts.push_back(
          own.is_none()
              ? ""
              : nb::cast<std::string>(is_json ? nb::module_::import_("json").attr("dumps")(own)
                                              : nb::object(nb::str(own))));
    }
    return column;
  }

  Names names_, added_;
  std::vector<Column> columns_;
  size_t rows_ = 0;
};

Dataset table_of(nb::handle features, nb::handle labels) {
  CsvWriter writer;
  writer.add(features, "x");
  Dataset dataset{"the table.csv"};
  if (labels.is_valid()) dataset.label = writer.add(labels, "label");
  dataset.table = std::make_shared<const std::string>(writer.text());
  return dataset;
}

/// Whether it has names or texts, which only the reader of tables makes something of.
bool needs_table(nb::handle part) {
  // Another library's tensor has only numbers, and may lie on a GPU.
  const bool is_tensor = nb::hasattr(part, "__dlpack__") && !nb::hasattr(part, "flags");
  return is_frame(part) || (!is_tensor && !holds_numbers(as_numpy(part)));
}

/// Names the arrays of a tuple: the model's inputs in their order, and then the labels.
Tensors by_position(nb::handle parts, const Names& inputs) {
  if (nb::len(parts) > 0 && is_mapping(parts[0]) && nb::len(parts) <= 2) {
    Tensors tensors = to_tensors(parts[0], "a batch", true);
    if (nb::len(parts) == 2) tensors["labels"] = to_tensor(parts[1], "labels");
    return tensors;
  }
  if (nb::len(parts) == 0 || nb::len(parts) > inputs.size() + 1)
    fail("a tuple must have an array for each of the inputs {} and then the labels, but has {}",
         quoted_list(inputs), nb::len(parts));
  Tensors tensors;
  for (size_t i = 0; i < nb::len(parts); ++i) {
    // With fewer arrays than inputs, the last one is still the labels.
    const std::string name = i > 0 && i + 1 == nb::len(parts) && nb::len(parts) != inputs.size()
                                 ? "labels"
                                 : inputs.at(i);
    tensors[name] = to_tensor(parts[i], name);
  }
  return tensors;
}

Batches batches_of(nb::handle data, const Names& inputs) {
  return [data, inputs]() -> NextBatch {
    const nb::gil_scoped_acquire held;
    const std::shared_ptr<PyObject> iterator(nb::iter(data).release().ptr(), [](PyObject* object) {
      const nb::gil_scoped_acquire again;
      Py_DECREF(object);
    });
    return [iterator, inputs]() -> std::optional<Tensors> {
      const nb::gil_scoped_acquire again;
      const nb::object batch = nb::steal(PyIter_Next(iterator.get()));
      if (PyErr_Occurred() != nullptr) throw nb::python_error();
      if (!batch.is_valid()) return std::nullopt;
      if (is_array(batch)) return by_position(nb::make_tuple(batch), inputs);
      return nb::isinstance<nb::tuple>(batch) || nb::isinstance<nb::list>(batch)
                 ? by_position(batch, inputs)
                 : to_tensors(batch, "a batch", true);
    };
  };
}

}  // namespace

Data to_data(nb::handle data, const Model& model) {
  Names inputs;
  for (const ValueInfo& input : model.inputs()) inputs.push_back(input.name);
  if (is_path(data) || is_dataset(data)) return to_dataset(data);
  if (is_mapping(data)) return to_tensors(data, "the data", true);
  if (nb::hasattr(data, "to_frame") && has_dates(data) && !is_frame(data)) {
    const nb::object frame = data.attr("to_frame")("label");  // A series in time.
    return to_data(frame, model);
  }
  if (is_frame(data) || is_array(data)) return to_data(nb::make_tuple(data), model);
  // A tuple of batches has no array or texts of its own.
  const auto is_batch = [](nb::handle part) {
    return is_mapping(part) || (nb::isinstance<nb::tuple>(part) && nb::len(part) > 0 &&
                                is_array(part[0]) && nb::cast<int>(part[0].attr("ndim")) > 0);
  };
  if (nb::isinstance<nb::tuple>(data) && nb::len(data) > 0 && !is_batch(data[nb::len(data) - 1])) {
    const bool is_table = nb::len(data) <= 2 && !is_mapping(data[0]) &&
                          (needs_table(data[0]) || (nb::len(data) == 2 && needs_table(data[1])));
    return is_table
               ? Data(table_of(data[0], nb::len(data) == 2 ? nb::object(data[1]) : nb::object()))
               : by_position(data, inputs);
  }
  if (!nb::isinstance<nb::iterable>(data)) {
    fail(
        "data must be a mapping of arrays, (X, y), a DataFrame, a path, a Dataset or an iterable "
        "of batches, but is of type {}",
        kind_of(data));
  }
  return batches_of(data, inputs);
}

}  // namespace onnxgrad::python
