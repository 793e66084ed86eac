// A template's values, which behave as Python's, and the arena and the limits of one rendering.
// Values own nothing: they point into the arena, the template or the caller's variables.
#pragma once

#include <cstdint>
#include <memory_resource>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>

namespace onnxgrad::data::jinja {

/// The limit on the nesting of a template's syntax, and on that of values.
constexpr int kMaxNesting = 200;

enum class Kind : uint8_t {
  Undefined,  // Its text is the name that was not found.
  None,
  Bool,
  Int,
  Float,
  String,
  List,
  Tuple,
  Range,
  View,       // A dict's keys, values or items.
  Dict,       // Keys alternate with their values.
  Generator,  // Its cell has a list, until that is read.
  Namespace,  // Its cell has a dict that no other value shares.
  Loop,
  Macro,
  Function,  // Its text is its name, and so is a method's.
  Method
};

struct Loop;
struct Node;

struct Value {
  Kind kind = Kind::Undefined;
  bool is_safe = false;  // A string that is Jinja's Markup, which escapes what is added to it.
  uint32_t size = 0;
  union {
    const char* chars = nullptr;
    int64_t integer;
    double real;
    int32_t start_and_step[2];
    const Value* first;
    Value* cell;
    Loop* loop;
    const Node* macro;
  };

  bool is_whole() const { return kind == Kind::Int || kind == Kind::Bool; }
  bool is_number() const { return is_whole() || kind == Kind::Float; }
  bool is_array() const { return kind == Kind::List || kind == Kind::Tuple; }
  size_t bytes() const { return size * (kind == Kind::String ? 1 : sizeof(Value)); }
  std::string_view text() const { return {chars, size}; }
  std::span<const Value> items() const { return {first, size}; }
};
using Values = std::span<const Value>;

constexpr Value kNone{.kind = Kind::None, .integer = 0}, kFalse{.kind = Kind::Bool, .integer = 0};
inline Value boolean(bool truth) { return {.kind = Kind::Bool, .integer = truth}; }
inline Value integer(int64_t number) { return {.kind = Kind::Int, .integer = number}; }
inline Value real(double number) { return {.kind = Kind::Float, .real = number}; }
inline Value text_view(std::string_view text, Kind kind = Kind::String) {
  return {.kind = kind, .size = static_cast<uint32_t>(text.size()), .chars = text.data()};
}
inline Value list_view(Values items, Kind kind = Kind::List) {
  return {.kind = kind, .size = static_cast<uint32_t>(items.size()), .first = items.data()};
}

/// Counts the steps of one rendering, and holds all that it makes until it ends. The limit on
/// that memory is also the limit on any string or list.
class Work {
 public:
  /// Raises the limits for so many bytes of variables.
  void allow(size_t bytes);
  void spend(size_t steps) {
    if ((steps_left_ -= static_cast<int64_t>(steps)) < 0) run_out();
  }
  void scan(size_t bytes) { spend(1 + bytes / 16); }
  /// Fails unless there is room for a string or list of this size.
  void fit(size_t bytes) const;
  void append(std::string& text, std::string_view more);

  void* allocate(size_t bytes);
  std::span<Value> values(size_t count);
  Value text(std::string_view text);
  Value list(Values items, Kind kind = Kind::List);
  Value cell(Value content, Kind kind);
  /// Concatenates two strings, or two lists, in amortized time linear in the second.
  Value joined(Value a, Value b);

 private:
  [[noreturn]] static void run_out();
  int64_t steps_left_ = 10'000'000;
  size_t bytes_left_ = size_t{64} << 20;
  std::pmr::monotonic_buffer_resource arena_{size_t{16} << 10};
  std::unordered_map<const char*, size_t> room_after_;  // Spare bytes, by where they start.
};

/// Says that `action`, such as "index", cannot be done to this value.
[[noreturn]] void cannot(std::string_view action, Value value);
int64_t as_integer(Value value);
std::string_view as_text(Value value);
bool is_true(Value value);
bool equal(Work& work, Value a, Value b, int depth = 0);
/// Negative, zero or positive.
int order(Work& work, Value a, Value b, int depth = 0);
bool contains(Work& work, Value container, Value part);
/// `sign` is one of + - * / %, or f for floor division.
Value arithmetic(Work& work, char sign, Value a, Value b);

int64_t length(Work& work, Value value);
/// What a loop over the value visits.
Values elements(Work& work, Value value);
/// Of a list, a tuple or a range, without a check of the index.
Value element_at(Value sequence, size_t index);
Value slice(Work& work, Value value, Value start, Value stop, Value step);
void check_hashable(Work& work, Value key, int depth = 0);
const Value* find_key(Work& work, Value dict, Value key);
/// From keys and values in turn. A repeated key keeps its first place and its last value.
Value make_dict(Work& work, Values pairs);
bool has_method(Value value, std::string_view name);
/// `value.name`, which prefers a method to a key, and `value[key]`, which does the opposite.
Value attribute(Work& work, Value value, std::string_view name);
Value item(Work& work, Value value, Value key);

}  // namespace onnxgrad::data::jinja
