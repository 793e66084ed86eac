// Parsing, checking and describing one option. The command line, C and Python all go through these
// functions, and so take the same values and give the same errors.
#include "options/schema.hpp"

#include <charconv>

#include "core/fail.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"

namespace onnxgrad {
namespace {

template <class T>
std::optional<T> from_text(std::string_view text) {
  text = trimmed(text);
  if (text.starts_with('+')) text.remove_prefix(1);
  T number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

/// Parses a size in bytes. "500MB" counts in thousands, while "1.5GiB" and "2G" count in 1024s.
std::optional<double> bytes_in(std::string_view text) {
  const size_t end = std::min(text.find_first_not_of("0123456789.e+"), text.size());
  const std::optional<double> number = as_number(text.substr(0, end));
  std::string unit = lowercase(trimmed(text.substr(end)));
  const size_t prefix = unit.empty() ? std::string::npos : std::string_view("kmgt").find(unit[0]);
  if (prefix != std::string::npos) unit.erase(0, 1);
  if (!number || (!unit.empty() && unit != "b" && unit != "ib")) return std::nullopt;
  return *number *
         (prefix == std::string::npos ? 1 : std::pow(unit == "b" ? 1000 : 1024, prefix + 1));
}

std::string bound_text(double bound) {
  const double exponent = std::log2(bound);
  return exponent == std::floor(exponent) && std::abs(exponent) > 20 && bound > 0
             ? fmt::format("2^{}", exponent)
             : fmt::format("{}", bound);
}

bool is_whole(double number) { return number == std::floor(number) && std::abs(number) < 0x1p63; }

/// What a value must be, by Option::Type.
constexpr std::array kTypeWords{"true or false",
                                "a whole number",
                                "a size, such as 500MB or 1.5GiB",
                                "a number",
                                "a string",
                                "a path",
                                "one character, or tab",
                                "whole numbers",
                                "numbers",
                                "a list of strings",
                                "a string or a list of strings"};

/// Converts `value` to `type`, or returns nothing if it does not fit. Numbers convert between bool,
/// int64_t and double.
std::optional<OptionValue> as_type(Option::Type type, OptionValue value) {
  const auto* text = std::get_if<std::string>(&value);
  auto* numbers = std::get_if<std::vector<double>>(&value);
  std::optional<double> number;
  std::visit(
      [&]<class T>(const T& held) {
        if constexpr (std::is_arithmetic_v<T>) number = static_cast<double>(held);
      },
      value);
  const auto unless = [&](bool is_wrong) { return is_wrong ? std::nullopt : std::optional(value); };
  switch (type) {
    case Option::Flag:
      if (!number || (*number != 0 && *number != 1)) return std::nullopt;
      return number == 1;
    case Option::Integer:
      if (std::holds_alternative<int64_t>(value)) return value;
      if (!number || !is_whole(*number)) return std::nullopt;
      return static_cast<int64_t>(*number);
    case Option::Size:
      if (text != nullptr) number = bytes_in(*text);
      if (!number || !(*number >= 0)) return std::nullopt;
      return static_cast<int64_t>(std::min(*number, 0x1p62));
    case Option::Number: return number ? std::optional<OptionValue>(*number) : std::nullopt;
    case Option::Text:
    case Option::Path: return unless(text == nullptr);
    case Option::Letter:
      if (text != nullptr && (*text == "tab" || *text == "\\t")) return "\t";
      return unless(text == nullptr || text->size() > 1);
    case Option::Integers:
    case Option::Numbers:
      if (number) numbers = &value.emplace<std::vector<double>>(1, *number);
      return unless(numbers == nullptr ||
                    (type == Option::Integers && !std::ranges::all_of(*numbers, is_whole)));
    case Option::Names:
      if (text != nullptr) return std::vector{*text};
      [[fallthrough]];
    default:
      return unless(text == nullptr && !std::holds_alternative<std::vector<std::string>>(value));
  }
}

}  // namespace

std::optional<double> as_number(std::string_view text) { return from_text<double>(text); }

std::string to_string(const OptionValue& value) {
  return std::visit(
      []<class T>(const T& held) -> std::string {
        if constexpr (std::is_empty_v<T>) {
          return "none";
        } else if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string>) {
          return fmt::format("{}", held);
        } else {
          return fmt::format("{}", fmt::join(held, ","));
        }
      },
      value);
}

std::string Option::key() const {
  std::string key = rules.key == "-" ? "" : rules.key.empty() ? name : rules.key;
  std::ranges::replace(key, '_', '-');
  return key;
}

bool Option::is_unset_by_default() const {
  return initial.index() == 0 || to_string(initial).empty();
}

std::string Option::range() const {
  if (std::isfinite(rules.least) && std::isfinite(rules.most))
    return fmt::format("from {} to {}", bound_text(rules.least), bound_text(rules.most));
  std::vector<std::string> words;
  if (std::isfinite(rules.least)) words.push_back("at least " + bound_text(rules.least));
  if (std::isfinite(rules.above))
    words.push_back(rules.above == 0 ? "positive" : "above " + bound_text(rules.above));
  if (std::isfinite(rules.most)) words.push_back("at most " + bound_text(rules.most));
  if (std::isfinite(rules.below)) words.push_back("below " + bound_text(rules.below));
  return fmt::format("{}", fmt::join(words, " and "));
}

std::string Option::full_help() const {
  std::string text = help;
  if (!rules.choices.empty()) text += fmt::format(" One of {}.", fmt::join(rules.choices, ", "));
  if (!is_unset_by_default() && !rules.is_required && initial != OptionValue(false))
    text += fmt::format(" By default, {}.", to_string(initial));
  return text;
}

OptionValue Option::checked(OptionValue value) const {
  if (value.index() == 0 && is_unset_by_default() && !rules.is_required) return initial;
  const std::optional<OptionValue> typed = as_type(type, value);
  if (!typed) {
    const char* quote = std::holds_alternative<std::string>(value) ? "\"" : "";
    fail("{} must be {}, but is {}{}{}", name, kTypeWords[type], quote, to_string(value), quote);
  }
  value = *typed;
  const auto require_range = [&](const std::string& what, double number) {
    // An infinite bound on a norm is no bound, and so is allowed.
    const bool is_unbounded = number == INFINITY && initial.index() == 0;
    if (number >= rules.least && number <= rules.most && number > rules.above &&
        (number < rules.below || is_unbounded))
      return;
    fail("{} must be {}, but is {}", what,
         std::isfinite(number) || std::min(rules.most, rules.below) < INFINITY ? range() : "finite",
         number);
  };
  if (const auto* number = std::get_if<double>(&value)) require_range(name, *number);
  if (const auto* number = std::get_if<int64_t>(&value))
    require_range(name, static_cast<double>(*number));
  if (const auto* numbers = std::get_if<std::vector<double>>(&value)) {
    if (!parts.empty() && numbers->size() != parts.size())
      fail("{} must be {} numbers, but is {}", name, parts.size(), to_string(value));
    for (size_t i = 0; i < numbers->size(); ++i)
      require_range(fmt::format("{}[{}]", name, i), (*numbers)[i]);
  }
  if (const auto* text = std::get_if<std::string>(&value);
      text != nullptr && !rules.choices.empty() && !contains(rules.choices, *text) &&
      value != initial) {
    if (type == WordOrNames)
      fail("{} must be a list, or one of {}, but is \"{}\"", name, quoted_list(rules.choices),
           *text);
    fail("there is no {} \"{}\": the choices are {}", name, *text,
         choices_for(*text, rules.choices));
  }
  return value;
}

OptionValue Option::parsed(const std::string& text) const {
  switch (type) {
    case Flag:
      if (lowercase(text) == "true" || lowercase(text) == "false") return lowercase(text) == "true";
      [[fallthrough]];
    case Integer:
      if (const std::optional<int64_t> number = from_text<int64_t>(text)) return *number;
      // A seed may use all 64 bits, so an integer without a range also takes uint64 values.
      if (const auto bits = from_text<uint64_t>(text); bits && range().empty())
        return static_cast<int64_t>(*bits);
      return text;
    case Number: return as_number(text) ? OptionValue(*as_number(text)) : text;
    case Integers:
    case Numbers: {
      std::vector<double> numbers;
      for (std::string rest = text; numbers.empty() || !rest.empty();) {
        const std::optional<double> number = as_number(take_until(rest, ','));
        if (!number) return text;
        numbers.push_back(*number);
      }
      return numbers;
    }
    case Names:
    case WordOrNames: {
      if (contains(rules.choices, text)) return text;
      if (!rules.takes_commas) return std::vector{text};
      std::vector<std::string> names;
      for (std::string rest = text; names.empty() || !rest.empty();)
        names.push_back(take_until(rest, ','));
      return names;
    }
    default: return text;
  }
}

OptionValues Kind::completed(const OptionValues& given) const {
  OptionValues all;
  std::vector<std::string> names;
  for (const Option& option : options) {
    const auto found = given.find(names.emplace_back(option.name));
    if (found == given.end() && option.rules.is_required) fail("{} needs {}", name, option.name);
    all[option.name] = found != given.end() ? option.checked(found->second) : option.initial;
  }
  for (const auto& entry : given) {
    if (!all.contains(entry.first))
      fail("\"{}\" is not an option of {}, which has {}", entry.first, name,
           choices_for(entry.first, names));
  }
  return all;
}

}  // namespace onnxgrad
