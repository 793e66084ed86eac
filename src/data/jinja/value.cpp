// Python's operators on a template's values: comparison, arithmetic, indexing and iteration.
#include "data/jinja/value.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/fail.hpp"
#include "data/jinja/strings.hpp"

namespace onnxgrad::data::jinja {
namespace {

/// Holds any integer or float exactly.
long double widened(Value number) {
  return number.is_whole() ? static_cast<long double>(number.integer) : number.real;
}

std::string described(Value value) {
  constexpr const char* kNames[] = {"an undefined value",
                                    "none",
                                    "a boolean",
                                    "an integer",
                                    "a float",
                                    "a string",
                                    "a list",
                                    "a tuple",
                                    "a range",
                                    "a dict's view",
                                    "a dict",
                                    "a generator",
                                    "a namespace",
                                    "the loop",
                                    "a macro",
                                    "a function",
                                    "a method"};
  if (value.kind != Kind::Undefined || value.size == 0) return kNames[static_cast<int>(value.kind)];
  return fmt::format("\"{}\", which is undefined", value.text());
}

/// Division and remainder round towards minus infinity.
Value whole_arithmetic(char sign, int64_t a, int64_t b) {
  int64_t result = 0;
  if (sign == '+'   ? __builtin_add_overflow(a, b, &result)
      : sign == '-' ? __builtin_sub_overflow(a, b, &result)
      : sign == '*' ? __builtin_mul_overflow(a, b, &result)
                    : a == INT64_MIN)
    fail("integers of more than 64 bits are not supported");
  if (sign != 'f' && sign != '%') return integer(result);
  const bool is_below = a % b != 0 && (a < 0) != (b < 0);
  return integer(sign == 'f' ? a / b - is_below : a % b + (is_below ? b : 0));
}

Value repeated(Work& work, Value value, int64_t times) {
  const size_t bytes = value.bytes(), count = std::clamp<int64_t>(times, 0, INT32_MAX);
  char* copy = static_cast<char*>(work.allocate(bytes * count));
  for (size_t at = 0; at < bytes * count; at += bytes) std::copy_n(value.chars, bytes, copy + at);
  return with_text(value, {copy, value.size * count});
}

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

}  // namespace

void Work::allow(size_t bytes) {
  steps_left_ += static_cast<int64_t>(256 * bytes);
  bytes_left_ = std::min<size_t>(bytes_left_ + 64 * bytes, INT32_MAX);
}

void Work::run_out() { fail("the template takes too many steps"); }

void Work::fit(size_t bytes) const {
  if (bytes > bytes_left_) fail("the template's strings and lists take too much memory");
}

void Work::append(std::string& text, std::string_view more) {
  scan(more.size());
  fit(text.size() + more.size());
  text += more;
}

void* Work::allocate(size_t bytes) {
  fit(bytes);
  scan(bytes);
  bytes_left_ -= bytes;
  return arena_.allocate(std::max<size_t>(bytes, 1), alignof(Value));
}

std::span<Value> Work::values(size_t count) {
  return {static_cast<Value*>(allocate(count * sizeof(Value))), count};
}

Value Work::text(std::string_view text) {
  char* copy = static_cast<char*>(allocate(text.size()));
  return text_view({copy, text.copy(copy, text.size())});
}

Value Work::list(Values items, Kind kind) {
  const std::span<Value> copy = values(items.size());
  std::ranges::copy(items, copy.begin());
  return list_view(copy, kind);
}

Value Work::cell(Value content, Kind kind) {
  return {.kind = kind, .cell = &(values(1)[0] = content)};
}

Value Work::joined(Value a, Value b) {
  const size_t front = a.bytes(), back = b.bytes();
  const auto room = room_after_.find(a.chars + front);
  size_t spare = front + back < 1024 ? 0 : (front + back) / 2;
  if (front > 0 && room != room_after_.end() && room->second >= back) {
    spare = room->second - back;
    room_after_.erase(room);
    scan(back);
  } else {
    char* copy = static_cast<char*>(allocate(front + back + spare));
    std::copy_n(a.chars, front, copy);
    a.chars = copy;
  }
  const char* end = std::copy_n(b.chars, back, const_cast<char*>(a.chars) + front);
  if (spare > 0) room_after_[end] = spare;
  a.size += b.size;
  return a;
}

void cannot(std::string_view action, Value value) {
  fail("cannot {} {}", action, described(value));
}

int64_t as_integer(Value value) {
  if (!value.is_whole()) fail("expected an integer, but got {}", described(value));
  return value.integer;
}

std::string_view as_text(Value value) {
  if (value.kind != Kind::String) fail("expected a string, but got {}", described(value));
  return value.text();
}

bool is_true(Value value) {
  if (value.kind <= Kind::None) return false;
  if (value.is_number()) return value.is_whole() ? value.integer != 0 : value.real != 0;
  return value.kind > Kind::Dict || value.size > 0;
}

bool equal(Work& work, Value a, Value b, int depth) {
  work.spend(1);
  if (a.is_number() && b.is_number()) return widened(a) == widened(b);
  if (a.kind != b.kind || a.kind <= Kind::None) return a.kind == b.kind;
  if (a.kind == Kind::Namespace) return a.cell == b.cell;
  if (a.kind != Kind::String && a.kind != Kind::Dict && !a.is_array()) cannot("compare", a);
  if (a.size != b.size) return false;
  if (a.kind == Kind::String) return work.scan(a.size), a.text() == b.text();
  if (depth > kMaxNesting) fail("values are nested too deeply");
  for (size_t i = 0; i < a.size; ++i) {
    const Value* other = a.is_array() ? &b.first[i] : find_key(work, b, a.first[i++]);
    if (other == nullptr || !equal(work, a.first[i], *other, depth + 1)) return false;
  }
  return true;
}

int order(Work& work, Value a, Value b, int depth) {
  work.spend(1);
  if (a.is_number() && b.is_number()) {
    if (std::isunordered(widened(a), widened(b))) fail("ordering NaN is not supported");
    return (widened(a) > widened(b)) - (widened(a) < widened(b));
  }
  if (a.kind != b.kind || (a.kind != Kind::String && !a.is_array()))
    fail("cannot order {} and {}", described(a), described(b));
  if (a.kind == Kind::String) return work.scan(a.size), a.text().compare(b.text());
  for (size_t i = 0; i < std::min(a.size, b.size); ++i) {
    if (!equal(work, a.first[i], b.first[i], depth + 1))
      return order(work, a.first[i], b.first[i], depth + 1);
  }
  return (a.size > b.size) - (a.size < b.size);
}

bool contains(Work& work, Value container, Value part) {
  if (container.kind == Kind::String)
    return find_text(work, container.text(), as_text(part)) != std::string_view::npos;
  if (container.kind == Kind::Dict) check_hashable(work, part);
  if (container.kind == Kind::Dict) return find_key(work, container, part) != nullptr;
  return std::ranges::any_of(elements(work, container),
                             [&](Value element) { return equal(work, element, part); });
}

Value arithmetic(Work& work, char sign, Value a, Value b) {
  const auto is_sequence = [](Value x) { return x.kind == Kind::String || x.is_array(); };
  if (sign == '+' && a.kind == b.kind && is_sequence(a))
    return a.is_safe || b.is_safe ? work.joined(escaped(work, a), escaped(work, b))
                                  : work.joined(a, b);
  if (sign == '*' && is_sequence(a)) return repeated(work, a, as_integer(b));
  if (sign == '*' && is_sequence(b)) return repeated(work, b, as_integer(a));
  if (sign == '%' && a.kind == Kind::String) fail("formatting with \"%\" is not supported");
  const std::string_view name = sign == 'f' ? "//" : std::string_view(&sign, 1);
  if (!a.is_number() || !b.is_number())
    fail("cannot apply \"{}\" to {} and {}", name, described(a), described(b));
  if ((sign == '/' || sign == 'f' || sign == '%') && !is_true(b)) fail("division by zero");
  if (a.is_whole() && b.is_whole() && sign != '/')
    return whole_arithmetic(sign, a.integer, b.integer);
  const auto x = static_cast<double>(widened(a)), y = static_cast<double>(widened(b));
  if (sign == 'f' || sign == '%') fail("\"{}\" of floats is not supported", name);
  if (a.is_whole() && b.is_whole() && (x != widened(a) || y != widened(b)))
    fail("\"/\" of integers of more than 53 bits is not supported");
  return real(sign == '+' ? x + y : sign == '-' ? x - y : sign == '*' ? x * y : x / y);
}

int64_t length(Work& work, Value value) {
  if (value.kind == Kind::Undefined) return 0;
  if (value.kind < Kind::String || value.kind > Kind::Dict) cannot("take the length of", value);
  if (value.kind == Kind::String) return count_letters(work, value.text());
  return value.kind == Kind::Dict ? value.size / 2 : value.size;
}

Values elements(Work& work, Value value) {
  if (value.is_array() || value.kind == Kind::View) return value.items();
  if (value.kind == Kind::Generator) {
    if (value.cell->kind == Kind::None) fail("reading a generator twice is not supported");
    return std::exchange(*value.cell, kNone).items();
  }
  if (value.kind != Kind::Undefined && (value.kind < Kind::String || value.kind > Kind::Dict))
    cannot("iterate over", value);
  const std::span<Value> all = work.values(length(work, value));
  for (size_t i = 0, at = 0; i < all.size(); at += all[i++].size) {
    all[i] = value.kind == Kind::String ? text_view(first_letter(value.text().substr(at)))
             : value.kind == Kind::Dict ? value.first[2 * i]
                                        : element_at(value, i);
  }
  return all;
}

Value element_at(Value sequence, size_t index) {
  if (sequence.kind != Kind::Range) return sequence.first[index];
  return integer(sequence.start_and_step[0] +
                 sequence.start_and_step[1] * static_cast<int64_t>(index));
}

Value slice(Work& work, Value value, Value start, Value stop, Value step) {
  if (value.kind != Kind::String && !value.is_array()) cannot("slice", value);
  const int64_t size = length(work, value);
  const int64_t stride =
      step.kind == Kind::None ? 1 : std::clamp(as_integer(step), -size - 1, size + 1);
  if (stride == 0) fail("a slice's step cannot be zero");
  const int64_t low = stride > 0 ? 0 : -1, high = size + low;
  const auto place = [&](Value bound, int64_t fallback) {
    if (bound.kind == Kind::None) return fallback;
    return std::clamp(as_integer(bound) + (as_integer(bound) < 0 ? size : 0), low, high);
  };
  const int64_t from = place(start, stride > 0 ? low : high);
  const int64_t to = place(stop, stride > 0 ? high : low), count = std::max<int64_t>(to - from, 0);
  if (stride == 1 && value.is_array())
    return list_view(value.items().subspan(from, count), value.kind);
  if (stride == 1) return with_text(value, letters_at(value.text(), from, count));
  const Values all = elements(work, value);
  std::vector<Value> picked;
  for (int64_t i = from; stride > 0 ? i < to : i > to; i += stride) picked.push_back(all[i]);
  if (value.is_array()) return work.list(picked, value.kind);
  return with_text(value, join(work, picked, "").text());
}

void check_hashable(Work& work, Value key, int depth) {
  work.spend(1);
  if (depth > kMaxNesting) fail("values are nested too deeply");
  if (key.kind == Kind::List || key.kind == Kind::Dict) cannot("make a key of", key);
  if (key.kind != Kind::Tuple) return;
  for (const Value part : key.items()) check_hashable(work, part, depth + 1);
}

const Value* find_key(Work& work, Value dict, Value key) {
  for (size_t i = 0; i < dict.size; i += 2) {
    if (equal(work, dict.first[i], key)) return &dict.first[i + 1];
  }
  return nullptr;
}

Value make_dict(Work& work, Values pairs) {
  const std::span<Value> all = work.values(pairs.size());
  Value dict = list_view(all.first(0), Kind::Dict);
  for (size_t i = 0; i < pairs.size(); i += 2) {
    check_hashable(work, pairs[i]);
    const Value* found = find_key(work, dict, pairs[i]);
    if (found == nullptr) all[dict.size++] = pairs[i];
    all[found == nullptr ? dict.size++ : found - all.data()] = pairs[i + 1];
  }
  return dict;
}

/// Every public attribute of Python's types that the sandbox shows, whether it can be called here
/// or not, since a template may ask if one is defined.
bool has_method(Value value, std::string_view name) {
  if (value.kind == Kind::Dict)
    return is_one_of(name, {"get", "items", "keys", "values", "copy", "fromkeys"});
  if (value.is_array() || value.kind == Kind::Range)
    return is_one_of(name, {"count", "index"}) || (value.kind == Kind::List && name == "copy");
  constexpr std::string_view kOfStrings =
      " split strip lstrip rstrip startswith endswith replace capitalize casefold center count"
      " encode expandtabs find format format_map index isalnum isalpha isascii isdecimal isdigit"
      " isidentifier islower isnumeric isprintable isspace istitle isupper join ljust lower"
      " maketrans partition removeprefix removesuffix rfind rindex rjust rpartition rsplit"
      " splitlines swapcase title translate upper zfill ";
  return value.kind == Kind::String && name.size() < 16 && name.find(' ') == name.npos &&
         kOfStrings.find(" " + std::string(name) + " ") != name.npos;
}

Value attribute(Work& work, Value value, std::string_view name) {
  if (has_method(value, name)) return text_view(name, Kind::Method);
  if (value.kind == Kind::Undefined || value.kind == Kind::Loop || value.kind == Kind::Macro ||
      name.starts_with("__") ||
      (value.is_number() && is_one_of(name, {"real", "imag", "numerator", "denominator"})) ||
      (value.kind == Kind::Range && is_one_of(name, {"start", "stop", "step"})))
    cannot(fmt::format("read the attribute \"{}\" of", name), value);
  // The sandbox turns the methods that would change a dict into undefined values.
  const Value dict = value.kind == Kind::Namespace ? *value.cell : value;
  const bool is_hidden = value.kind == Kind::Dict &&
                         is_one_of(name, {"pop", "update", "clear", "popitem", "setdefault"});
  const Value* found =
      dict.kind == Kind::Dict && !is_hidden ? find_key(work, dict, text_view(name)) : nullptr;
  return found != nullptr ? *found : text_view(name, Kind::Undefined);
}

Value item(Work& work, Value value, Value key) {
  if (value.kind == Kind::Dict) {
    if (const Value* found = find_key(work, value, key)) return *found;
  }
  if (key.kind == Kind::String) return attribute(work, value, key.text());
  if (value.kind == Kind::Undefined) cannot("index", value);
  if (!key.is_whole() || value.kind < Kind::String || value.kind > Kind::Range) return {};
  const int64_t size = length(work, value), index = key.integer + (key.integer < 0 ? size : 0);
  if (index < 0 || index >= size) return {};
  if (value.kind != Kind::String) return element_at(value, index);
  return with_text(value, letters_at(value.text(), index, 1));
}

}  // namespace onnxgrad::data::jinja
