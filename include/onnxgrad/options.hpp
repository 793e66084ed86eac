// The terms in which options are described.
//
// A struct of options lists its members in a `describe` function, each with its help and its range.
// The command's flags, C's keys, Python's keywords and stubs, the checks of values and the
// reference page all come from that list.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#pragma GCC visibility push(default)
namespace onnxgrad {

/// std::monostate stands for "not given".
using OptionValue = std::variant<std::monostate, bool, int64_t, double, std::string,
                                 std::vector<double>, std::vector<std::string>>;

/// An optimizer's or a loss's options, by name. The accessors need the option to be there, in that
/// type.
struct OptionValues : std::map<std::string, OptionValue> {
  using map::map;

  bool has(const std::string& name) const { return count(name) != 0 && at(name).index() != 0; }
  bool flag(const std::string& name) const { return std::get<bool>(at(name)); }
  int64_t integer(const std::string& name) const { return std::get<int64_t>(at(name)); }
  double number(const std::string& name) const { return std::get<double>(at(name)); }
  const std::string& text(const std::string& name) const { return std::get<std::string>(at(name)); }
  const std::vector<double>& numbers(const std::string& name) const {
    return std::get<std::vector<double>>(at(name));
  }
};

template <class T>
inline OptionValue option_value(const T& value) {
  return value;
}
template <class T>
inline OptionValue option_value(const std::optional<T>& value) {
  return value ? option_value(*value) : OptionValue();
}
inline OptionValue option_value(const std::pair<double, double>& pair) {
  return std::vector<double>{pair.first, pair.second};
}
template <size_t kSize>
inline OptionValue option_value(const std::array<double, kSize>& numbers) {
  return std::vector<double>(numbers.begin(), numbers.end());
}

/// Options that go together, under one heading of `--help`. A command, or a C function, takes whole
/// topics.
enum class OptionTopic : uint8_t {
  Loading,
  Reading,
  Augmenting,
  BatchSize,
  Fitting,
  Optimizer,
  Step,
  Loss,
  Selection,
  Precision,
  Replicas,
  Generating,
  Predicting,
};

/// What an option's type does not say.
struct OptionRules {
  /// Each number must be finite, and within these. `above` and `below` exclude their bounds.
  double least = -HUGE_VAL, most = HUGE_VAL, above = -HUGE_VAL, below = HUGE_VAL;
  /// A text must be one of these, if there are any.
  std::vector<std::string> choices{};
  /// Its flag and C key, if that is not its name with hyphens. It has none if this is "-".
  std::string key{};
  /// For a list of names on the command line: commas separate them instead of spaces.
  bool takes_commas = false;
  /// For Python: whether it can be passed by position, and whether it must be passed.
  bool is_positional = false, is_required = false;
  /// If set, an empty list from Python is an error with this message, instead of meaning the
  /// default.
  std::string if_empty{};
  /// Replicas may differ in it.
  bool is_local = false;
};

}  // namespace onnxgrad
#pragma GCC visibility pop
