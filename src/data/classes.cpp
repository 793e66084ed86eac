// Orders class names, and handles classes whose names are numbers.
#include "data/classes.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>
#include <set>

#include "core/fail.hpp"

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
