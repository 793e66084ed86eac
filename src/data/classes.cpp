// Orders class names, and handles classes whose names are numbers.
#include "data/classes.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>
#include <set>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace onnxgrad::data {
namespace {

bool is_index(const std::string& name) {
  return !name.empty() && name.size() < 10 &&
         name.find_first_not_of("0123456789") == std::string::npos;
}

}  // namespace

std::vector<std::string> classes_for(std::vector<std::string> names, const Wanted& wanted) {
  const std::vector<std::string>& known = wanted.preprocessing.classes;
  const std::set<std::string> lookup(known.begin(), known.end());
  const auto unknown =
      std::ranges::find_if(names, [&](const std::string& name) { return !lookup.contains(name); });
  if (unknown == names.end()) return known;
  if (!wanted.is_training && !known.empty())
    fail("the class \"{}\" is not one of the model's: {}", *unknown, choices_for(*unknown, known));

  const bool are_numbers = std::ranges::all_of(names, is_index);
  std::ranges::sort(names, {}, [&](const std::string& name) {
    return std::pair(are_numbers ? std::stoi(name) : 0, name);
  });
  if (!are_numbers) {
    std::map<std::string_view, size_t> places;
    for (const std::string& name : known) places.emplace(name, places.size());
    std::ranges::stable_sort(names, {}, [&](const std::string& name) {
      return places.contains(name) ? places.at(name) : places.size();
    });
  }
  if (!wanted.outputs) return names;
  // A model with one output is a binary classifier, and so has two classes.
  const int64_t room = std::max<int64_t>(*wanted.outputs, 2);
  // Names that are valid output indices keep those positions, even if the data lacks some.
  if (are_numbers && std::stoi(names.back()) < room) {
    std::vector<std::string> numbered(std::stoi(names.back()) + 1);
    for (size_t i = 0; i < numbered.size(); ++i) numbered[i] = std::to_string(i);
    for (const std::string& name : names) numbered[std::stoi(name)] = name;
    const auto is_kept = [&](const std::string& name) { return numbered[std::stoi(name)] == name; };
    if (std::ranges::all_of(names, is_kept)) return numbered;
  }
  if (std::ssize(names) > room) {
    fail(
        "it has {0} classes, {1}, but the model has {2} outputs: give it a new head, with "
        "--classes {0} or replace_head",
        names.size(), quoted_list(names), *wanted.outputs);
  }
  if (std::ssize(names) < room && !wanted.is_training) {
    fail(
        "it has the classes {}, but the model has {} outputs, and does not say which is which: "
        "give them in their order, with --class-names",
        quoted_list(names), *wanted.outputs);
  }
  return names;
}

NamedLabels label_by_name(const std::vector<std::string>& names, const Wanted& wanted,
                          const std::function<std::string(int64_t)>& place) {
  const std::vector<std::string>& known = wanted.preprocessing.classes;
  struct Spelling {
    int64_t first = 0, count = 0, position = 0;
    std::string_view chosen{};
  };
  std::map<std::string_view, Spelling> spellings;
  for (int64_t i = 0; i < std::ssize(names); ++i)
    ++spellings.try_emplace(names[i], Spelling{i}).first->second.count;
  const auto key_of = [](std::string_view name) {
    return name.size() > 1 ? folded(name) : std::string(name);
  };
  std::map<std::string, std::pair<int64_t, std::string_view>> best;  // A spelling, and its count.
  for (const std::string& name : known) best.try_emplace(key_of(name), INT64_MAX, name);
  for (const auto& [name, own] : spellings) {
    auto& chosen = best[key_of(name)];
    if (own.count > chosen.first) chosen = {own.count, name};
  }
  const std::set<std::string_view> exact(known.begin(), known.end());
  std::set<std::string> distinct;
  for (auto& [name, own] : spellings) {
    own.chosen = exact.contains(name) ? name : best.at(key_of(name)).second;
    distinct.emplace(own.chosen);
    if (!wanted.is_training && !known.empty() && !exact.contains(own.chosen))
      within(place(own.first), [&, &name = name] { classes_for({std::string(name)}, wanted); });
  }
  NamedLabels result{classes_for({distinct.begin(), distinct.end()}, wanted), {}};
  std::map<std::string_view, int64_t> positions;
  for (int64_t i = 0; i < std::ssize(result.classes); ++i) positions.emplace(result.classes[i], i);
  for (auto& [name, own] : spellings) own.position = positions.at(own.chosen);
  for (const std::string& name : names) result.positions.push_back(spellings.at(name).position);
  return result;
}

Tensor NamedLabels::labels() const {
  const std::vector<int64_t> values = labels_of(classes);
  std::vector<int64_t> all = positions;
  for (int64_t& each : all) each = values[each];
  return Tensor::from({std::ssize(all)}, all);
}

ClassPositions classes_by_position(std::vector<std::string> names, int64_t count,
                                   std::string_view task, const Wanted& wanted) {
  std::vector<std::string> known = wanted.preprocessing.classes;
  const int64_t room = known.empty() ? wanted.outputs.value_or(0) : std::ssize(known);
  const bool has_names = !names.empty(), is_same_task = !wanted.preprocessing.task.empty() &&
                                                        wanted.preprocessing.task[0] == task;
  while (std::ssize(names) < count) names.push_back(std::to_string(names.size()));
  std::map<std::string, int64_t> places;
  for (size_t i = 0; i < known.size(); ++i) places.emplace(folded(known[i]), i);
  // Positions are all that there is to go by, unless both have names.
  const bool goes_by_name = has_names && !std::ranges::all_of(known, is_index);
  ClassPositions result;
  std::set<std::string> seen;
  for (int64_t i = 0; i < std::ssize(names); ++i) {
    names[i] = composed(trimmed(names[i]));
    if (names[i].empty() || !is_utf8(names[i]) || !seen.insert(names[i]).second)
      fail("the names of the classes must differ, and be text, but one is \"{}\"", names[i]);
    const auto found = places.find(folded(names[i]));
    result.positions.push_back(goes_by_name ? (found != places.end() ? found->second : -1)
                               : i < room   ? i
                                            : -1);
  }
  const bool are_known = std::ranges::count(result.positions, -1) == 0;
  if (!wanted.is_training ||
      (are_known && (is_same_task || std::ssize(names) == room) && (goes_by_name || !has_names))) {
    if (known.empty() && std::ssize(names) == room) known = names;
    while (std::ssize(known) < room) known.push_back(std::to_string(known.size()));
    result.classes = known;
  } else {
    result.classes = names;
    std::iota(result.positions.begin(), result.positions.end(), 0);
  }
  return result;
}

std::vector<int64_t> class_values(const std::vector<std::string>& classes) {
  std::vector<int64_t> values;
  bool are_positions = true;
  for (const std::string& name : classes) {
    int32_t value = 0;
    const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), value);
    if (error != std::errc() || end != name.data() + name.size()) return {};
    are_positions = are_positions && value == std::ssize(values);
    values.push_back(value);
  }
  if (are_positions || std::set(values.begin(), values.end()).size() < values.size()) return {};
  return values;
}

std::vector<int64_t> labels_of(const std::vector<std::string>& classes) {
  std::vector<int64_t> labels = class_values(classes);
  if (!labels.empty()) return labels;
  labels.resize(classes.size());
  std::iota(labels.begin(), labels.end(), 0);
  return labels;
}

std::vector<std::string> renumbered_classes(const Tensor& labels, const Wanted& wanted) {
  if (!wanted.takes_classes || !wanted.outputs || !wanted.preprocessing.classes.empty() ||
      labels.rank() == 0 || labels.size() != labels.shape()[0] ||
      (*wanted.outputs == 1 && is_float(labels.dtype())))
    return {};
  const int64_t count = std::max<int64_t>(*wanted.outputs, 2);
  std::set<double> found;
  for (const double label : labels.to_vector<double>()) {
    if (label != std::floor(label)) return {};
    if (label != static_cast<double>(wanted.ignore_index)) found.insert(label);
    if (std::ssize(found) > count) return {};
  }
  const bool counts_from_one = std::ssize(found) == count && *found.begin() == 1 &&
                               *found.rbegin() == static_cast<double>(count);
  if (!counts_from_one && (count != 2 || found != std::set<double>{-1, 1})) return {};
  std::vector<std::string> names;
  for (const double label : found) names.push_back(std::to_string(std::llround(label)));
  return names;
}

}  // namespace onnxgrad::data
