// Jinja's filters, and transformers' tojson. A filter that is lazy in Jinja runs at once here, and
// hands its list to a generator.
#include <utf8proc.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "data/jinja/calls.hpp"

namespace onnxgrad::data::jinja {
namespace {

Value generator(Work& work, Values items) { return work.cell(work.list(items), Kind::Generator); }

/// Follows a path such as "function.name" or "calls.0". A path of none gives the value itself.
Value follow(Work& work, Value value, Value path, Value fallback = kNone) {
  if (path.kind == Kind::None) return value;
  const bool is_dotted = path.kind == Kind::String && contains(work, path, text_view("."));
  for (Value key :
       is_dotted ? split(work, path.text(), text_view("."), -1).items() : Values(&path, 1)) {
    if (int64_t index = 0;
        key.kind == Kind::String && key.size > 0 && key.chars[0] != '-' &&
        std::from_chars(key.chars, key.chars + key.size, index).ptr == key.chars + key.size)
      key = integer(index);
    value = item(work, value, key);
    if (value.kind == Kind::Undefined && fallback.kind != Kind::None) value = fallback;
  }
  return value;
}

Value key_of(Work& work, Value value, Value path, Value case_sensitive) {
  value = follow(work, value, path);
  const bool is_folded = value.kind == Kind::String && !is_true(case_sensitive);
  return is_folded ? recased(work, value, Case::Lower) : value;
}

Value sorted(Work& work, Values items, Value path, Value case_sensitive, Value reverse) {
  if (path.kind == Kind::String && contains(work, path, text_view(",")))
    fail("sorting by several attributes is not supported");
  const int sign = as_integer(reverse) != 0 ? -1 : 1;
  const std::span<Value> result = work.values(items.size());
  std::vector<std::pair<Value, Value>> keyed;
  for (const Value each : items) keyed.emplace_back(key_of(work, each, path, case_sensitive), each);
  std::ranges::stable_sort(keyed, [&](const auto& a, const auto& b) {
    return !equal(work, a.first, b.first) && sign * order(work, a.first, b.first) < 0;
  });
  std::ranges::transform(keyed, result.begin(), [](const auto& entry) { return entry.second; });
  return list_view(result);
}

/// Calls a filter or test on one element, with the arguments that `c` has left.
Value call_on(const Call& c, Family family, Value name, Value element) {
  c.work.scan(16 * (c.positional.size() + c.named.size()) + name.size);
  Call inner{c.work, element, c.positional, c.named};
  return call_builtin(family, as_text(name), inner);
}

template <bool kWanted, bool kHasPath>
Value filter_select(Call& c) {
  const Value path = kHasPath ? shifted(c) : kNone;
  const Value test = c.positional.empty() ? kNone : shifted(c);
  std::vector<Value> kept;
  for (const Value each : is_true(c.self) ? elements(c.work, c.self) : Values()) {
    c.work.spend(1);
    const Value subject = follow(c.work, each, path);
    if (is_true(test.kind == Kind::None ? subject : call_on(c, Family::Test, test, subject)) ==
        kWanted)
      kept.push_back(each);
  }
  return generator(c.work, kept);
}

Value filter_map(Call& c) {
  const bool is_path = c.positional.empty();
  const auto how =
      is_path ? take(c, {{"attribute"}, {"default", kNone}}) : std::array{shifted(c), kNone};
  std::vector<Value> results;
  for (const Value each : is_true(c.self) ? elements(c.work, c.self) : Values()) {
    results.push_back(is_path ? follow(c.work, each, how[0], how[1])
                              : call_on(c, Family::Filter, how[0], each));
  }
  return generator(c.work, results);
}

Value filter_unique(Call& c) {
  const auto [case_sensitive, path] = take(c, {{"case_sensitive", kFalse}, {"attribute", kNone}});
  std::vector<Value> seen, kept;
  for (const Value each : elements(c.work, c.self)) {
    const Value key = key_of(c.work, each, path, case_sensitive);
    check_hashable(c.work, key);
    if (contains(c.work, list_view(seen), key)) continue;
    seen.push_back(key);
    kept.push_back(each);
  }
  return generator(c.work, kept);
}

Value filter_sort(Call& c) {
  const auto [reverse, case_sensitive, path] =
      take(c, {{"reverse", kFalse}, {"case_sensitive", kFalse}, {"attribute", kNone}});
  return sorted(c.work, elements(c.work, c.self), path, case_sensitive, reverse);
}

Value filter_dictsort(Call& c) {
  const auto [case_sensitive, by, reverse] =
      take(c, {{"case_sensitive", kFalse}, {"by", text_view("key")}, {"reverse", kFalse}});
  if (as_text(by) != "key" && by.text() != "value") fail("a dict is sorted by key or by value");
  const Values pairs = view_of(c.work, c.self, 2).items();
  return sorted(c.work, pairs, integer(by.text() == "value"), case_sensitive, reverse);
}

Value filter_join(Call& c) {
  const auto [separator, path] = take(c, {{"d", text_view("")}, {"attribute", kNone}});
  std::vector<Value> parts;
  for (const Value each : elements(c.work, c.self)) parts.push_back(follow(c.work, each, path));
  return join(c.work, parts, to_text(c.work, separator).text());
}

Value filter_default(Call& c) {
  const auto [other, if_false] = take(c, {{"default_value", text_view("")}, {"boolean", kFalse}});
  return c.self.kind == Kind::Undefined || (is_true(if_false) && !is_true(c.self)) ? other : c.self;
}

Value filter_tojson(Call& c) {
  const auto [ensure_ascii, indent, separators, sort_keys] = take(
      c,
      {{"ensure_ascii", kFalse}, {"indent", kNone}, {"separators", kNone}, {"sort_keys", kFalse}});
  JsonStyle style{is_true(ensure_ascii), is_true(sort_keys), {}};
  if (indent.kind != Kind::None) {
    style.indent =
        as_text(indent.is_whole() ? arithmetic(c.work, '*', text_view(" "), indent) : indent);
    style.comma = ",";
  }
  if (separators.kind != Kind::None) {
    const Values both = elements(c.work, separators);
    if (both.size() != 2) fail("tojson needs two separators");
    style.comma = as_text(both[0]);
    style.colon = as_text(both[1]);
  }
  return to_text(c.work, c.self, &style);
}

/// Python's float(value), or nothing where that has a wrong type or spelling.
std::optional<double> parse_float(Work& work, Value value) {
  if (value.is_number()) return value.is_whole() ? static_cast<double>(value.integer) : value.real;
  if (value.kind == Kind::Undefined) cannot("make a number of", value);
  if (value.kind != Kind::String) return {};
  std::string_view text = strip(work, value, kNone, kBoth).text();
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  work.scan(text.size());
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const std::string_view rest(end, text.data() + text.size());
  if (error == std::errc() && rest.empty() && !text.ends_with(')')) return number;
  // Python also reads underscores between digits, and the digits of all scripts.
  if (error == std::errc::result_out_of_range || (error == std::errc() && rest.starts_with('_')) ||
      std::ranges::any_of(elements(work, text_view(rest)), [](Value letter) {
        return letter.size > 1 && utf8proc_category(code_of(letter.text())) == UTF8PROC_CATEGORY_ND;
      }))
    fail("reading \"{}\" as a number is not supported", text);
  return {};
}

Value filter_float(Call& c) {
  const Value fallback = take(c, {{"default", real(0)}})[0];
  const std::optional<double> number = parse_float(c.work, c.self);
  return number ? real(*number) : fallback;
}

Value filter_int(Call& c) {
  const Value fallback = take(c, {{"default", integer(0)}})[0];
  if (c.self.is_whole()) return integer(c.self.integer);
  const std::optional<double> number = parse_float(c.work, c.self);
  if (number && !(std::abs(*number) < 0x1p53)) fail("\"int\" of {} is not supported", *number);
  return number ? integer(static_cast<int64_t>(*number)) : fallback;
}

}  // namespace

Table filter_table() {
  return {{"capitalize", change_case<Case::Capital>},
          {"default d", filter_default},
          {"dictsort", filter_dictsort},
          {"escape e", [](Call& c) { return escaped(c.work, to_text(c.work, alone(c))); }},
          {"first",
           [](Call& c) { return item(c.work, list_view(elements(c.work, alone(c))), integer(0)); }},
          {"float", filter_float},
          {"int", filter_int},
          {"items",
           [](Call& c) {
             return generator(c.work, alone(c).kind == Kind::Undefined
                                          ? Values()
                                          : view_of(c.work, c.self, 2).items());
           }},
          {"join", filter_join},
          {"last",
           [](Call& c) {
             if (alone(c).kind == Kind::Generator) cannot("take the last of", c.self);
             return item(c.work,
                         c.self.kind == Kind::String ? c.self : list_view(elements(c.work, c.self)),
                         integer(-1));
           }},
          {"length count", [](Call& c) { return integer(length(c.work, alone(c))); }},
          {"list", [](Call& c) { return list_view(elements(c.work, alone(c))); }},
          {"lower", change_case<Case::Lower>},
          {"map", filter_map},
          {"reject", filter_select<false, false>},
          {"rejectattr", filter_select<false, true>},
          {"replace", replaced<true>},
          {"reverse",
           [](Call& c) {
             const Value all =
                 alone(c).kind == Kind::String ? c.self : list_view(elements(c.work, c.self));
             const Value back = slice(c.work, all, kNone, kNone, integer(-1));
             return c.self.kind == Kind::String || c.self.kind == Kind::Generator
                        ? back
                        : c.work.cell(back, Kind::Generator);
           }},
          {"safe",
           [](Call& c) {
             Value text = to_text(c.work, alone(c));
             text.is_safe = true;
             return text;
           }},
          {"select", filter_select<true, false>},
          {"selectattr", filter_select<true, true>},
          {"sort", filter_sort},
          {"string", [](Call& c) { return to_text(c.work, alone(c)); }},
          {"title", change_case<Case::Title>},
          {"tojson", filter_tojson},
          {"trim",
           [](Call& c) {
             return strip(c.work, to_text(c.work, c.self), take(c, {{"chars", kNone}})[0], kBoth);
           }},
          {"unique", filter_unique},
          {"upper", change_case<Case::Upper>}};
}

}  // namespace onnxgrad::data::jinja
