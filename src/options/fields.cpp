// Converts between the members of the public option structs and OptionValue, for FieldList::add. A
// member of a new C++ type needs an explicit instantiation at the end, and perhaps a case in the
// three functions above it.
#include "options/schema.hpp"

namespace onnxgrad {
namespace {

using NameList = std::vector<std::string>;
using WordOrNameList = std::variant<std::string, NameList>;

template <class Member>
constexpr bool kIsOptional = requires(Member member) {
  member.has_value();
};

template <class Member>
constexpr Option::Type type_of() {
  // clang-format off
  if constexpr (std::is_same_v<Member, std::optional<size_t>>) return Option::Size;
  else if constexpr (kIsOptional<Member>) return type_of<typename Member::value_type>();
  else if constexpr (std::is_same_v<Member, bool>) return Option::Flag;
  else if constexpr (std::is_same_v<Member, char>) return Option::Letter;
  else if constexpr (std::is_integral_v<Member>) return Option::Integer;
  else if constexpr (std::is_same_v<Member, double>) return Option::Number;
  else if constexpr (std::is_same_v<Member, std::filesystem::path>) return Option::Path;
  else if constexpr (std::is_same_v<Member, std::vector<int64_t>>) return Option::Integers;
  else if constexpr (std::is_same_v<Member, std::vector<double>>) return Option::Numbers;
  else if constexpr (std::is_same_v<Member, NameList>) return Option::Names;
  else if constexpr (std::is_same_v<Member, WordOrNameList>) return Option::WordOrNames;
  else return Option::Text;
  // clang-format on
}

template <class Member>
OptionValue value_in(const Member& member) {
  constexpr Option::Type kType = type_of<Member>();
  if constexpr (kType == Option::Size) {
    return member ? OptionValue(static_cast<int64_t>(std::min<size_t>(*member, INT64_MAX)))
                  : OptionValue();
  } else if constexpr (kIsOptional<Member>) {
    return member ? value_in(*member) : OptionValue();
  } else if constexpr (kType == Option::Letter) {
    return std::string(member != '\0' ? 1 : 0, member);
  } else if constexpr (kType == Option::Integer) {
    return static_cast<int64_t>(member);
  } else if constexpr (kType == Option::Path) {
    return member.string();
  } else if constexpr (kType == Option::Integers) {
    return std::vector<double>(member.begin(), member.end());
  } else if constexpr (kType == Option::WordOrNames) {
    return std::visit([](const auto& each) { return OptionValue(each); }, member);
  } else if constexpr (std::is_same_v<Member, Precision>) {
    return std::string(name_of(member));
  } else {
    return member;
  }
}

template <class Member>
Member member_from(const OptionValue& value) {
  constexpr Option::Type kType = type_of<Member>();
  if constexpr (kIsOptional<Member>) {
    return value.index() == 0 ? Member() : Member(member_from<typename Member::value_type>(value));
  } else if constexpr (kType == Option::Letter) {
    return std::get<std::string>(value)[0];
  } else if constexpr (kType == Option::Integer) {
    return static_cast<Member>(std::get<int64_t>(value));
  } else if constexpr (kType == Option::Path) {
    return std::get<std::string>(value);
  } else if constexpr (kType == Option::Integers) {
    const auto& numbers = std::get<std::vector<double>>(value);
    return Member(numbers.begin(), numbers.end());
  } else if constexpr (kType == Option::WordOrNames) {
    const auto* word = std::get_if<std::string>(&value);
    return word != nullptr ? Member(*word) : Member(std::get<NameList>(value));
  } else if constexpr (std::is_same_v<Member, Precision>) {
    return precision_named(std::get<std::string>(value));
  } else {
    return std::get<Member>(value);
  }
}

}  // namespace

template <class Member>
void FieldList::add(const char* name, Member& member, const char* help, OptionRules rules) {
  Option option{name, type_of<Member>(), value_in(member), help, std::move(rules), {}, topic_};
  if constexpr (std::is_same_v<Member, Precision>) {
    for (int i = 0; i <= static_cast<int>(Precision::Fp8); ++i)
      option.rules.choices.emplace_back(name_of(static_cast<Precision>(i)));
  }
  if (!prefix_.empty()) option.rules.key = prefix_ + option.key();
  fields.push_back({std::move(option), [&member] { return value_in(member); },
                    [&member](const OptionValue& value) { member = member_from<Member>(value); }});
}

#define ONNXGRAD_MEMBER(...) \
  template void FieldList::add(const char*, __VA_ARGS__&, const char*, OptionRules)
ONNXGRAD_MEMBER(bool);
ONNXGRAD_MEMBER(char);
ONNXGRAD_MEMBER(int64_t);
ONNXGRAD_MEMBER(uint64_t);
ONNXGRAD_MEMBER(double);
ONNXGRAD_MEMBER(std::optional<int64_t>);
ONNXGRAD_MEMBER(std::optional<size_t>);
ONNXGRAD_MEMBER(std::optional<double>);
ONNXGRAD_MEMBER(std::string);
ONNXGRAD_MEMBER(std::filesystem::path);
ONNXGRAD_MEMBER(std::vector<int64_t>);
ONNXGRAD_MEMBER(std::vector<double>);
ONNXGRAD_MEMBER(NameList);
ONNXGRAD_MEMBER(WordOrNameList);
ONNXGRAD_MEMBER(Precision);
#undef ONNXGRAD_MEMBER

}  // namespace onnxgrad
