// What the tables of filters and of methods share: the binding of arguments to parameters, and the
// operations that are in both.
#pragma once

#include <array>

#include "core/fail.hpp"
#include "data/jinja/builtins.hpp"
#include "data/jinja/strings.hpp"

namespace onnxgrad::data::jinja {

/// An entry's names are separated by spaces.
using Table = std::vector<std::pair<std::string_view, Builtin>>;
Table filter_table();

struct Parameter {
  std::string_view name;  // Empty if it can only be given by position.
  std::optional<Value> fallback = {};
};

template <size_t N>
std::array<Value, N> take(const Call& c, const Parameter (&parameters)[N]) {
  std::array<Value, N> values;
  size_t used = 0;
  for (size_t i = 0; i < N; ++i) {
    const auto& [name, fallback] = parameters[i];
    const Value* given = i < c.positional.size() ? &c.positional[i]
                         : name.empty()          ? nullptr
                                        : find_key(c.work, list_view(c.named), text_view(name));
    if (given == nullptr && !fallback) fail("an argument is missing");
    values[i] = given != nullptr ? *given : *fallback;
    used += given != nullptr;
  }
  if (used != c.positional.size() + c.named.size() / 2) fail("an argument is not supported");
  return values;
}

inline Value only(const Call& c) { return take(c, {{""}})[0]; }

/// The subject of a call that must have no arguments.
inline Value alone(const Call& c) {
  if (!c.positional.empty() || !c.named.empty()) fail("an argument is not supported");
  return c.self;
}

/// Removes the first argument, and gives it.
inline Value shifted(Call& c) {
  if (c.positional.empty()) fail("an argument is missing");
  const Value first = c.positional[0];
  c.positional.erase(c.positional.begin());
  return first;
}

/// A dict's keys (0), values (1) or pairs of both (2).
inline Value view_of(Work& work, Value dict, int part) {
  if (dict.kind != Kind::Dict) cannot("take the items of", dict);
  const std::span<Value> all = work.values(dict.size / 2);
  for (size_t i = 0; i < all.size(); ++i) {
    const Values pair = dict.items().subspan(2 * i, 2);
    all[i] = part == 2 ? list_view(pair, Kind::Tuple) : pair[part];
  }
  return list_view(all, Kind::View);
}

template <bool kIsFilter>
Value replaced(Call& c) {
  auto given = take(c, {{kIsFilter ? "old" : ""},
                        {kIsFilter ? "new" : ""},
                        {kIsFilter ? "count" : "", integer(-1)}});
  if (kIsFilter) given = {to_text(c.work, given[0]), to_text(c.work, given[1]), given[2]};
  const Value parts = split(c.work, to_text(c.work, c.self).text(), text_view(as_text(given[0])),
                            as_integer(given[2]));
  const std::string_view between = as_text(given[1]);
  return parts.size == 1 ? parts.first[0] : join(c.work, parts.items(), between);
}

template <Case kCase>
Value change_case(Call& c) {
  return recased(c.work, to_text(c.work, alone(c)), kCase);
}

}  // namespace onnxgrad::data::jinja
