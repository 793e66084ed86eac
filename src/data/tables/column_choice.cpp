// A model takes the columns that it remembers. Otherwise the width of its input is the evidence
// for which columns it is meant to take.
#include "data/tables/column_choice.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/shape.hpp"

namespace onnxgrad::data {
namespace {

constexpr int64_t kUsualSteps = 32;

/// One sample's shape, with the first open axis as long as `count` numbers make it. Nothing if
/// they do not fit.
std::optional<Shape> sample_shape(const ValueInfo& input, size_t columns) {
  const auto count = static_cast<int64_t>(columns);
  const std::vector<Dimension> sizes = input.shape.value_or(std::vector<Dimension>(2));
  Shape shape;
  for (size_t axis = 1; axis < sizes.size(); ++axis) {
    const auto* size = std::get_if<int64_t>(&sizes[axis]);
    shape.push_back(size != nullptr ? *size : 1);
  }
  check_shape(shape);
  for (size_t axis = 1; axis < sizes.size(); ++axis) {
    if (!std::holds_alternative<int64_t>(sizes[axis]) && element_count(shape) > 0)
      shape[axis - 1] = std::max<int64_t>(count / element_count(shape), 1);
  }
  return element_count(shape) == count && count > 0 ? std::optional(shape) : std::nullopt;
}

class ColumnChooser {
 public:
  ColumnChooser(const CsvFile& file, const Dataset& dataset, const Wanted& wanted,
                const Columns& labels)
      : file_(file), dataset_(dataset), wanted_(wanted), labels_(labels) {
    for (const std::string& name : dataset.ignore) {
      // New data need not have what the training data had to be rid of.
      if (file.find(name) || wanted.preprocessing.columns.empty() || wanted.is_training)
        ignored_.push_back(file.column(name));
    }
    // Unnamed columns are a spreadsheet's margin, or the index that pandas writes.
    for (size_t i = 0; i < file.names().size(); ++i) {
      if (!file.names()[i].empty() && !contains(labels, i) && !contains(ignored_, i))
        free_.push_back(i);
    }
  }

  ColumnChoice choose() {
    const Columns known = wanted_.inputs.size() == 1 ? known_columns() : Columns();
    survey(known);
    if (wanted_.inputs.size() != 1) {
      choose_for_each_input();
    } else if (!known.empty()) {
      take_known(known);
    } else {
      choose_for_one_input();
    }
    if (dataset_.window && (!choice_.window || choice_.window->steps != *dataset_.window))
      fail("input \"{}\" is {}, which takes no window of {} of these rows", input().name,
           to_string(input()), *dataset_.window);
    return choice_;
  }

 private:
  const ValueInfo& input() const { return wanted_.inputs[0]; }
  bool fits(const Columns& columns) const {
    return sample_shape(input(), columns.size()).has_value();
  }

  Columns free_of(std::initializer_list<ColumnKind::Kind> kinds) const {
    Columns columns = free_;
    std::erase_if(columns, [&](size_t column) { return !contains(kinds, kinds_[column].kind); });
    return columns;
  }

  /// Finds by name the columns that the model was trained on. Returns nothing if they are to be
  /// chosen anew.
  Columns known_columns() const {
    const Preprocessing& known = wanted_.preprocessing;
    Columns columns;
    const bool has_numbers = !known.columns.empty() && is_number(known.columns[0]);
    if (!file_.has_header() && !has_numbers)
      return free_.size() == known.encodings.size() ? free_ : Columns();
    // Training may bring new columns, but not if a known one has moved, which would mix them up.
    bool has_moved = !std::ranges::all_of(known.encodings, &onnx::ColumnEncoding::is_number);
    for (size_t i = 0; i < std::min(free_.size(), known.columns.size()); ++i)
      has_moved = has_moved || file_.find(known.columns[i]).value_or(free_[i]) != free_[i];
    for (const std::string& name : known.columns) {
      const std::optional<size_t> found = file_.find(name);
      if (found && (std::ranges::binary_search(free_, *found) ||
                    (!known.window.empty() && contains(labels_, *found)))) {
        columns.push_back(*found);
      } else if ((wanted_.is_training && !has_moved) || (found && !ignored_.empty()) ||
                 has_numbers) {
        return {};
      } else {
        fail("the model was trained on the column \"{}\", but this has {}", name,
             choices_for(name, file_.names()));
      }
    }
    return columns;
  }

  /// Looks at all columns but the labels and the `known` ones, and notes the ids and the dates.
  void survey(const Columns& known) {
    Columns others;
    std::vector<bool> is_known(file_.names().size());
    for (const size_t column : known) is_known[column] = true;
    for (size_t i = 0; i < is_known.size(); ++i) {
      if (!is_known[i] && !contains(labels_, i)) others.push_back(i);
    }
    kinds_ = kinds_of_columns(file_, others);
    for (size_t i = 0; i < std::min(known.size(), wanted_.preprocessing.encodings.size()); ++i) {
      if (const auto& own = wanted_.preprocessing.encodings[i]; !own.date_format.empty())
        kinds_[known[i]] = {ColumnKind::Dates, own};
    }
    for (size_t i = kinds_.size(); i-- > 0;) {
      if (kinds_[i].kind == ColumnKind::Dates) choice_.dates = i;
      if (!is_known[i] && (kinds_[i].kind == ColumnKind::Ids || is_id_name(file_.names()[i])) &&
          !contains(labels_, i) && !file_.names()[i].empty() &&
          (kinds_[i].kind == ColumnKind::Ids || !choice_.ids))
        choice_.ids = i;
    }
    if (choice_.dates) choice_.date_format = kinds_[*choice_.dates].encoding.date_format;
  }

  void add_group(const ValueInfo& info, const Columns& columns, std::optional<Shape> shape = {}) {
    if (!shape) shape = sample_shape(info, columns.size());
    if (!shape) {
      std::vector<std::string> names;
      for (const size_t column : columns) names.push_back(file_.names()[column]);
      bool has_too_many = false;
      for (size_t count = 1; count < columns.size(); ++count)
        has_too_many = has_too_many || sample_shape(info, count);
      fail("input \"{}\" is {}, but there are {} columns for it: {}{}", info.name, to_string(info),
           columns.size(), quoted_list(names),
           has_too_many ? ". Leave some out with --ignore" : "");
    }
    choice_.groups.push_back({info.name, columns, *shape,
                              info.dtype == DType::Undefined ? DType::Float32 : info.dtype,
                              info.is_text});
  }

  /// Each input takes the column of its name. Failing that, one input of strings takes all
  /// categories, and one of numbers all numbers.
  void choose_for_each_input() {
    for (const ValueInfo& info : wanted_.inputs) {
      const Columns alike =
          info.is_text ? free_of({ColumnKind::Categories}) : free_of({ColumnKind::Numbers});
      // skl2onnx puts an underscore for each letter that a name in C could not have.
      const auto named = std::ranges::find_if(free_, [&](size_t column) {
        std::string name = file_.names()[column];
        std::ranges::replace_if(
            name, [](uint8_t c) { return c < 0x80 && std::isalnum(c) == 0; }, '_');
        return loosely(name) == loosely(info.name);
      });
      if (!file_.find(info.name) && named != free_.end()) {
        add_group(info, {*named});
      } else if (!file_.find(info.name) && sample_shape(info, alike.size()) &&
                 std::ranges::count(wanted_.inputs, info.is_text, &ValueInfo::is_text) == 1) {
        add_group(info, alike);
      } else {
        add_group(info, {file_.column(info.name)});
      }
    }
  }

  bool take_window(const Columns& columns, int64_t steps, bool may_be_flat) {
    choice_.window =
        window_shape(input(), std::ssize(columns), dataset_.window.value_or(steps), may_be_flat);
    if (choice_.window) add_group(input(), columns, Shape{std::ssize(columns)});
    if (choice_.window && choice_.dates) check_date(*choice_.dates);
    return choice_.window.has_value();
  }

  void take_known(const Columns& known) {
    const Preprocessing& remembered = wanted_.preprocessing;
    if (remembered.window.empty() ||
        !take_window(known, std::max<int64_t>(remembered.window[0], 1), true))
      add_group(input(), known);
    if (remembered.encodings.size() == known.size())
      choice_.groups[0].encodings = remembered.encodings;
  }

  /// Whether a row is one step of a series, and not a sample. The labels' columns may then be
  /// inputs too, which makes it a forecast.
  bool take_series(const Columns& numbers) {
    Columns all = numbers;
    all.insert(all.end(), labels_.begin(), labels_.end());
    std::ranges::sort(all);
    // An open axis of steps takes any row as a sequence, which a row of several numbers may be.
    const bool is_row_a_sample =
        fits(numbers) && input().shape && input().shape->size() == 3 &&
        (sample_shape(input(), numbers.size() * 2)
             ? numbers.size() > 1 && contains(*input().shape, Dimension(int64_t{1}))
             : true);
    if (is_row_a_sample && !dataset_.window) return false;
    const bool may_be_flat = dataset_.window || (choice_.dates && free_.size() <= 1 &&
                                                 numbers.empty() && !fits(labels_));
    return take_window(all, kUsualSteps, may_be_flat) ||
           take_window(numbers, kUsualSteps, may_be_flat);
  }

  void check_date(size_t column) const {
    if (kinds_[column].kind == ColumnKind::Dates && kinds_[column].encoding.date_format.empty())
      fail(
          "{} could have the day or the month first, as could all dates there. Write them as in "
          "2024-01-31",
          kinds_[column].example);
  }

  void choose_for_one_input() {
    choice_.is_new = true;
    // Ids that come again, as a customer's do, are left out only if that makes the rest fit.
    Columns rest = free_of({ColumnKind::Numbers});
    if (!fits(rest) &&
        std::erase_if(rest, [&](size_t column) { return is_id_name(file_.names()[column]); }) > 0 &&
        fits(rest)) {
      for (const size_t column : free_of({ColumnKind::Numbers}))
        kinds_[column].kind = contains(rest, column) ? ColumnKind::Numbers : ColumnKind::Ids;
    }
    const Columns numbers = free_of({ColumnKind::Numbers}),
                  categories = free_of({ColumnKind::Categories});
    const bool can_expand = wanted_.is_training && wanted_.can_fit_first_layer;
    Columns chosen = free_of({ColumnKind::Numbers, ColumnKind::Categories, ColumnKind::Dates});
    // Ids that are numbers stay if the input has room for them, and its layer cannot be changed.
    Columns with_ids = free_of({ColumnKind::Numbers, ColumnKind::Ids, ColumnKind::Empty});
    std::erase_if(with_ids, [&](size_t column) { return !kinds_[column].example.empty(); });
    const bool has_named_id = std::ranges::any_of(with_ids, [&](size_t column) {
      return kinds_[column].kind == ColumnKind::Ids && is_id_name(file_.names()[column]);
    });
    if (input().is_text) {
      add_group(input(), fits(free_) ? free_ : chosen);
    } else if (categories.empty() && take_series(numbers)) {
      chosen = choice_.groups[0].columns;
    } else if (categories.empty() && fits(numbers)) {
      add_group(input(), chosen = numbers);
    } else if (categories.empty() && fits(with_ids) && !(can_expand && has_named_id)) {
      add_group(input(), chosen = with_ids);
    } else if (can_expand && !chosen.empty() &&
               (chosen != numbers || fits(with_ids) || fits(free_))) {
      add_group(input(), chosen, Shape{std::ssize(chosen)});
    } else {
      refuse_texts();
      add_group(input(), chosen);
    }
    for (const size_t column : choice_.groups[0].columns) {
      check_date(column);
      choice_.groups[0].encodings.push_back(kinds_[column].encoding);
    }
    note_left_out(choice_.groups[0].columns);
  }

  void refuse_texts() const {
    for (const size_t column :
         free_of({ColumnKind::Categories, ColumnKind::Dates, ColumnKind::FreeText})) {
      if (kinds_[column].kind != ColumnKind::Categories && !fits(free_)) continue;
      fail("{} is not a number, and {}. Mend it, or leave the column out with --ignore",
           kinds_[column].example,
           wanted_.is_training
               ? "only an untrained model that starts with a matmul can be fitted to such a column"
               : "the model has not been trained on that column");
    }
  }

  void note_left_out(const Columns& chosen) {
    constexpr std::array kReasons{"", "categories", "dates", "an id", "free text", "empty"};
    for (const size_t column : free_) {
      if (!std::ranges::binary_search(chosen, column))
        choice_.left_out.push_back(
            fmt::format("\"{}\" ({})", file_.names()[column], kReasons[kinds_[column].kind]));
    }
  }

  const CsvFile& file_;
  const Dataset& dataset_;
  const Wanted& wanted_;
  const Columns& labels_;
  Columns ignored_, free_;
  std::vector<ColumnKind> kinds_;
  ColumnChoice choice_;
};

}  // namespace

ColumnChoice choose_columns(const CsvFile& file, const Dataset& dataset, const Wanted& wanted,
                            const Columns& labels) {
  return ColumnChooser(file, dataset, wanted, labels).choose();
}

}  // namespace onnxgrad::data
