// The one description of options, from which the flags, C's keys, Python's keywords, the stubs and
// the reference page come. Options are declared in two ways:
// - A public struct, such as FitOptions, lists its members in `describe`. `fields_of` reads that
// list.
// - A kind of optimizer or loss is an entry of a table, in train/optimizers/optimizers.cpp or
//   train/losses/losses.cpp. Its values live in an OptionValues.
#pragma once

#include <filesystem>
#include <functional>

#include "onnxgrad/options.hpp"
#include "onnxgrad/precision.hpp"

namespace onnxgrad {

struct Option {
  /// Each type's comment names the alternative of OptionValue that holds it.
  enum Type : uint8_t {
    Flag,         // bool
    Integer,      // int64_t
    Size,         // int64_t: bytes, which may be given as text such as "500MiB"
    Number,       // double
    Text,         // std::string
    Path,         // std::string
    Letter,       // std::string: one character, or none
    Integers,     // std::vector<double>
    Numbers,      // std::vector<double>: as many as it has parts, if it has any
    Names,        // std::vector<std::string>
    WordOrNames,  // std::string, if it is one of the choices, or else std::vector<std::string>
  };

  std::string name;
  Type type;
  OptionValue initial;
  std::string help;
  OptionRules rules{};
  /// For Numbers of a fixed count: the name of each by itself, such as "beta1".
  std::vector<std::string> parts{};
  OptionTopic topic{};

  /// Its flag without the dashes, which is also its key in C. It is empty if it has none.
  std::string key() const;
  /// Whether it is unset by default: nothing, or an empty text or list. Python shows that as None.
  bool is_unset_by_default() const;
  /// Such as "at least 0 and below 1", or empty.
  std::string range() const;
  /// Its help, and then its choices and its default.
  std::string full_help() const;

  /// `value` in this option's own type. It raises if that cannot be, or if a rule is broken.
  OptionValue checked(OptionValue value) const;
  /// Parses one word of the command line, which for a list gives some of its items. The result has
  /// yet to be `checked`.
  OptionValue parsed(const std::string& text) const;
};

/// Formats `value` as it would be written on the command line.
std::string to_string(const OptionValue& value);
/// Parses a number, independently of the locale.
std::optional<double> as_number(std::string_view text);

/// An option that is a member of a particular struct, which must outlive it.
struct Field : Option {
  std::function<OptionValue()> get;
  /// The value must come from `checked`.
  std::function<void(const OptionValue&)> set;
};

/// The visitor that a struct's `describe` is given, which collects a Field for each member. The
/// member's C++ type decides the option's type.
class FieldList {
 public:
  /// Sets the topic of the members that follow. `prefix` goes in front of their keys.
  void topic(OptionTopic topic, std::string prefix = "") {
    topic_ = topic;
    prefix_ = std::move(prefix);
  }

  template <class Member>
  void add(const char* name, Member& member, const char* help,
           OptionRules rules = {});  // In fields.cpp.

  std::vector<Field> fields;

 private:
  OptionTopic topic_{};
  std::string prefix_;
};

/// The fields of `options`. Each one's `initial` is the member's current value.
template <class Options>
std::vector<Field> fields_of(Options& options) {
  FieldList list;
  options.describe(list);
  return std::move(list.fields);
}

/// Refuses members that break their rules.
template <class Options>
void check_fields(Options options) {
  for (const Field& field : fields_of(options)) field.checked(field.initial);
}

/// One kind of optimizer or loss, or another set of options that makes one Python class and one C++
/// struct.
struct Kind {
  std::string name;        // As the command line and checkpoints know it, such as "adamw".
  std::string class_name;  // Such as "AdamW".
  std::string summary;
  std::vector<Option> options;

  /// Returns `given` with defaults for the options that it leaves out. Refuses unknown names and
  /// bad values.
  OptionValues completed(const OptionValues& given) const;
};

std::vector<const Kind*> optimizer_kinds();
std::vector<const Kind*> loss_kinds();

}  // namespace onnxgrad
