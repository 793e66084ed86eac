// The schema's options as Python's keywords: their values, their types and their documentation.
#include "bindings.hpp"
#include "core/fail.hpp"

namespace onnxgrad::python {
namespace {

/// By Option::Type.
const std::array<std::string, 11> kPythonTypes{"bool",
                                               "int",
                                               "float | str",
                                               "float",
                                               "str",
                                               kPathType,
                                               "str",
                                               "int | Sequence[int]",
                                               "ArrayLike",
                                               "str | Sequence[str]",
                                               "str | Sequence[str]"};

/// Converts `object` to the closest alternative of OptionValue. Option::checked then decides
/// whether that is acceptable.
OptionValue nearest_value(const Option& option, nb::handle object) {
  if (object.is_none()) return {};
  if (option.type == Option::Path) return to_path(object).string();
  if (nb::isinstance<nb::str>(object)) return nb::cast<std::string>(object);
  if (option.type >= Option::Names) return to_names(object, option.name.c_str());
  if (nb::isinstance<nb::bool_>(object)) return nb::cast<bool>(object);
  if (option.type == Option::Integer && PyIndex_Check(object.ptr()) != 0) {
    // A seed may have all 64 bits, and is held as those.
    const nb::object whole = nb::steal(PyNumber_Index(object.ptr()));
    if (!whole.is_valid()) throw nb::python_error();
    if (int64_t number = 0; nb::try_cast(whole, number)) return number;
    if (uint64_t bits = 0; option.range().empty() && nb::try_cast(whole, bits))
      return static_cast<int64_t>(bits);
  }
  if (option.type >= Option::Integers) return to_tensor(object, option.name).to_vector<double>();
  if (double number = 0; nb::try_cast(object, number)) return number;
  fail("{} cannot be {}, which is of type {}", option.name, nb::repr(object).c_str(),
       kind_of(object));
}

}  // namespace

OptionValue to_value(const Option& option, nb::handle object) {
  OptionValue value = option.checked(nearest_value(option, object));
  if (!object.is_none() && !option.rules.if_empty.empty() && value == option.initial)
    fail("{}: {} is empty", option.rules.if_empty, option.name);
  return value;
}

nb::object to_object(const Option& option, const OptionValue& value) {
  if (value == option.initial && option.is_unset_by_default() && !option.rules.is_required)
    return nb::none();
  if (option.type == Option::Path)
    return nb::module_::import_("os").attr("fsdecode")(nb::bytes(to_string(value).c_str()));
  if (const auto* numbers = std::get_if<std::vector<double>>(&value);
      numbers != nullptr && option.type == Option::Integers)
    return nb::tuple(nb::cast(std::vector<int64_t>(numbers->begin(), numbers->end())));
  const nb::object object = nb::cast(value);
  return nb::isinstance<nb::list>(object) ? nb::tuple(object) : object;
}

void set_keywords(const std::vector<Field>& fields, const nb::kwargs& keywords, const char* call) {
  std::vector<std::string> names;
  for (const Field& field : fields) names.push_back(field.name);
  for (const auto& [key, object] : keywords) {
    const auto name = nb::cast<std::string>(key);
    const auto field = std::ranges::find(fields, name, &Field::name);
    if (field == fields.end())
      throw nb::type_error(
          fmt::format("{}() has no argument \"{}\"{}", call, name, did_you_mean(name, names))
              .c_str());
    field->set(to_value(*field, object));
  }
}

Parameter parameter_of(const Option& option) {
  Parameter parameter{option.name, kPythonTypes[option.type], option.help};
  if (!option.parts.empty())
    parameter.type = fmt::format(
        "tuple[{}]", fmt::join(std::vector<std::string>(option.parts.size(), "float"), ", "));
  if (!option.rules.choices.empty())
    parameter.help += fmt::format(" One of {}.", quoted_list(option.rules.choices));
  if (const std::string range = option.range(); !range.empty())
    parameter.help += fmt::format(" It must be {}.", range);
  parameter.is_positional = option.rules.is_positional;
  if (option.rules.is_required) return parameter;
  if (option.is_unset_by_default()) parameter.type += " | None";
  parameter.fallback = nb::repr(to_object(option, option.initial)).c_str();
  return parameter;
}

std::string signature_of(const std::string& name, const Parameters& parameters,
                         const std::string& result, bool is_method) {
  std::vector<std::string> words;
  if (is_method) words.emplace_back("self");
  bool has_keywords = false;
  for (const auto& [own, type, help, fallback, is_positional] : parameters) {
    if (!is_positional && !std::exchange(has_keywords, true)) words.emplace_back("*");
    words.push_back(fmt::format("{}: {}{}", own, type, fallback.empty() ? "" : " = " + fallback));
  }
  return fmt::format("def {}({}) -> {}", name, fmt::join(words, ", "), result);
}

std::string docstring_of(const std::string& summary, const Parameters& parameters) {
  std::string text = summary + (parameters.empty() ? "" : "\n\nArgs:");
  for (const Parameter& each : parameters)
    text += fmt::format("\n    {}: {}", each.name, each.help);
  return text;
}

}  // namespace onnxgrad::python
