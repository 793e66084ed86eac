// Jinja's tests, Python's methods, the global functions, and the look-up of all built-ins by name.
#include "data/jinja/builtins.hpp"

#include <fmt/chrono.h>

#include <algorithm>

#include "core/platform/process.hpp"
#include "data/jinja/calls.hpp"

namespace onnxgrad::data::jinja {
namespace {

template <Ends kEnds>
Value method_strip(Call& c) {
  return strip(c.work, c.self, take(c, {{"", kNone}})[0], kEnds);
}

template <Ends kEnd>
Value has_affix(Call& c) {
  const Value given = only(c);
  return boolean(std::ranges::any_of(
      given.kind == Kind::Tuple ? given.items() : Values(&given, 1), [&](Value affix) {
        c.work.scan(as_text(affix).size());
        return kEnd == kLeft ? c.self.text().starts_with(affix.text())
                             : c.self.text().ends_with(affix.text());
      }));
}

Value function_range(Call& c) {
  auto [start, stop, step] = take(c, {{""}, {"", integer(0)}, {"", integer(1)}});
  if (c.positional.size() == 1) std::swap(start, stop);
  for (const Value bound : {start, stop, step}) {
    if (as_integer(bound) != static_cast<int32_t>(bound.integer))
      fail("ranges beyond 32 bits are not supported");
  }
  if (step.integer == 0) fail("a range's step cannot be zero");
  const int64_t reach = stop.integer - start.integer + step.integer - (step.integer > 0 ? 1 : -1);
  const int64_t count = std::max<int64_t>(reach / step.integer, 0);
  if (count > 100'000) fail("a range has at most 100000 numbers");
  return {
      .kind = Kind::Range,
      .size = static_cast<uint32_t>(count),
      .start_and_step = {static_cast<int32_t>(start.integer), static_cast<int32_t>(step.integer)}};
}

Value function_dict(Call& c) {
  if (c.positional.empty()) return make_dict(c.work, c.named);
  const Value base = shifted(c);
  if (base.kind != Kind::Dict || !c.positional.empty()) cannot("make a dict of", base);
  c.named.insert(c.named.begin(), base.items().begin(), base.items().end());
  return make_dict(c.work, c.named);
}

Value function_namespace(Call& c) {
  const Value dict = function_dict(c);
  for (const Value name : elements(c.work, dict)) {
    if (as_text(name).starts_with('_')) fail("a namespace cannot hold \"{}\"", name.text());
  }
  return c.work.cell(dict, Kind::Namespace);
}

Value function_strftime_now(Call& c) {
  const std::tm now = local_time();
  std::string text;
  for (std::string_view rest = as_text(take(c, {{"format"}})[0]); !rest.empty();) {
    const std::string field(rest.substr(0, rest[0] != '%' ? 1 : rest.starts_with("%-") ? 3 : 2));
    rest.remove_prefix(field.size());
    if (field[0] == '%' && field != "%%" &&
        field.find_first_of("aAbBdDeFHIjmMpSTuwyY") != field.size() - 1)
      fail("strftime_now's \"{}\" is not supported", field);
    std::string piece =
        field[0] != '%'
            ? field
            : fmt::format(fmt::runtime("{:%" + field.substr(field.size() - 1) + "}"), now);
    // A hyphen drops the padding.
    if (field.size() == 3)
      piece.erase(0, std::min(piece.find_first_not_of("0 "), piece.size() - 1));
    c.work.append(text, piece);
  }
  return c.work.text(text);
}

template <Kind... kKinds>
Value is_kind(Call& c) {
  return boolean(((alone(c).kind == kKinds) || ...));
}

Value is_same(Value a, Value b) {
  if (a.kind == b.kind && a.kind != Kind::None && a.kind != Kind::Bool)
    cannot("apply \"sameas\" to", a);
  return boolean(a.kind == b.kind && a.integer == b.integer);
}

Value has_remainder(const Call& c, Value divisor, int remainder) {
  return boolean(as_integer(arithmetic(c.work, '%', c.self, divisor)) == remainder);
}

const Table kTests = {
    {"defined", [](Call& c) { return boolean(alone(c).kind != Kind::Undefined); }},
    {"undefined", is_kind<Kind::Undefined>},
    {"none", is_kind<Kind::None>},
    {"boolean", is_kind<Kind::Bool>},
    {"integer", is_kind<Kind::Int>},
    {"float", is_kind<Kind::Float>},
    {"number", is_kind<Kind::Bool, Kind::Int, Kind::Float>},
    {"string", is_kind<Kind::String>},
    {"mapping", is_kind<Kind::Dict>},
    {"sequence",
     is_kind<Kind::Undefined, Kind::String, Kind::List, Kind::Tuple, Kind::Range, Kind::Dict>},
    {"iterable", is_kind<Kind::Undefined, Kind::String, Kind::List, Kind::Tuple, Kind::Range,
                         Kind::View, Kind::Dict, Kind::Generator, Kind::Loop>},
    {"callable", is_kind<Kind::Undefined, Kind::Loop, Kind::Macro, Kind::Function, Kind::Method>},
    {"true", [](Call& c) { return is_same(alone(c), boolean(true)); }},
    {"false", [](Call& c) { return is_same(alone(c), kFalse); }},
    {"sameas", [](Call& c) { return is_same(c.self, only(c)); }},
    {"odd", [](Call& c) { return alone(c), has_remainder(c, integer(2), 1); }},
    {"even", [](Call& c) { return alone(c), has_remainder(c, integer(2), 0); }},
    {"divisibleby", [](Call& c) { return has_remainder(c, only(c), 0); }},
    {"in", [](Call& c) { return boolean(contains(c.work, only(c), c.self)); }},
    {"== eq equalto", [](Call& c) { return boolean(equal(c.work, c.self, only(c))); }},
    {"!= ne", [](Call& c) { return boolean(!equal(c.work, c.self, only(c))); }},
    {"< lt lessthan", [](Call& c) { return boolean(order(c.work, c.self, only(c)) < 0); }},
    {"> gt greaterthan", [](Call& c) { return boolean(order(c.work, c.self, only(c)) > 0); }},
    {"<= le", [](Call& c) { return boolean(order(c.work, c.self, only(c)) <= 0); }},
    {">= ge", [](Call& c) { return boolean(order(c.work, c.self, only(c)) >= 0); }}};

/// No two types share one of these names, and `has_method` says whose each is.
const Table kMethods = {
    {"get",
     [](Call& c) {
       const auto [key, fallback] = take(c, {{""}, {"", kNone}});
       check_hashable(c.work, key);
       const Value* found = find_key(c.work, c.self, key);
       return found != nullptr ? *found : fallback;
     }},
    {"keys", [](Call& c) { return view_of(c.work, alone(c), 0); }},
    {"values", [](Call& c) { return view_of(c.work, alone(c), 1); }},
    {"items", [](Call& c) { return view_of(c.work, alone(c), 2); }},
    {"capitalize", change_case<Case::Capital>},
    {"lower", change_case<Case::Lower>},
    {"upper", change_case<Case::Upper>},
    {"strip", method_strip<kBoth>},
    {"lstrip", method_strip<kLeft>},
    {"rstrip", method_strip<kRight>},
    {"startswith", has_affix<kLeft>},
    {"endswith", has_affix<kRight>},
    {"replace", replaced<false>},
    {"split",
     [](Call& c) {
       const auto [separator, most] = take(c, {{"sep", kNone}, {"maxsplit", integer(-1)}});
       return split(c.work, c.self.text(), separator, as_integer(most));
     }},
    {"find",
     [](Call& c) {
       const size_t at = find_text(c.work, c.self.text(), as_text(only(c)));
       return integer(at > c.self.size ? -1 : count_letters(c.work, c.self.text().substr(0, at)));
     }},
    {"join", [](Call& c) {
       const Values parts = elements(c.work, only(c));
       std::ranges::for_each(parts, as_text);
       return join(c.work, parts, c.self.text());
     }}};

const Table kFunctions = {{"dict", function_dict},
                          {"namespace", function_namespace},
                          {"range", function_range},
                          {"strftime_now", function_strftime_now},
                          {"raise_exception", [](Call& c) -> Value {
                             fail("{}", to_text(c.work, take(c, {{"message"}})[0]).text());
                           }}};

}  // namespace

Builtin find_builtin(Family family, std::string_view name) {
  static const auto by_name = [] {
    std::vector<std::unordered_map<std::string_view, Builtin>> maps;
    for (const Table& table : {filter_table(), kTests, kMethods, kFunctions}) {
      auto& map = maps.emplace_back();
      for (const auto& [names, builtin] : table) {
        for (size_t at = 0, end = 0; end != names.npos; at = end + 1)
          map[names.substr(at, (end = names.find(' ', at)) - at)] = builtin;
      }
    }
    return maps;
  }();
  const auto& map = by_name[static_cast<int>(family)];
  const auto found = map.find(name);
  return found == map.end() ? nullptr : found->second;
}

Value call_builtin(Family family, std::string_view name, Call& call) {
  constexpr const char* kFamilies[] = {"filter", "test", "method", "function"};
  const Builtin builtin = find_builtin(family, name);
  if (builtin == nullptr)
    fail("the {} \"{}\" is not supported", kFamilies[static_cast<int>(family)], name);
  return builtin(call);
}

}  // namespace onnxgrad::data::jinja
