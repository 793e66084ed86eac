// Python's strings on valid UTF-8, where a letter is a code point, and values printed as text.
#pragma once

#include <optional>

#include "data/jinja/value.hpp"

namespace onnxgrad::data::jinja {

/// Empty if the text is.
std::string_view first_letter(std::string_view text);
int32_t code_of(std::string_view letter);
std::string letter_of(int32_t code);
int64_t count_letters(Work& work, std::string_view text);
std::string_view letters_at(std::string_view text, int64_t first, int64_t count);
size_t find_text(Work& work, std::string_view text, std::string_view part, size_t from = 0);

enum Ends : uint8_t { kLeft = 1, kRight = 2, kBoth = 3 };
std::string_view without_space(std::string_view text, Ends ends);
/// `letters` is a string, or none for white space.
Value strip(Work& work, Value string, Value letters, Ends ends);
/// `separator` is a string, or none for runs of white space. A negative `most` is no limit.
Value split(Work& work, std::string_view text, Value separator, int64_t most);
Value join(Work& work, Values parts, std::string_view separator);

/// Capital is for the first letter, and Title for that of each word as Jinja's filter sees them.
enum class Case : uint8_t { Lower, Upper, Capital, Title };
Value recased(Work& work, Value string, Case wanted);
/// Other text with the same mark of safety.
Value with_text(Value string, std::string_view text);
/// Escaped for HTML and marked as safe, unless it is so already.
Value escaped(Work& work, Value string);

/// The options of Python's json.dumps.
struct JsonStyle {
  bool ensure_ascii = false, sort_keys = false;
  std::optional<std::string_view> indent;
  std::string_view comma = ", ", colon = ": ";
};
/// Appends Python's str(value), or JSON if there is a style.
void print(Work& work, std::string& out, Value value, const JsonStyle* json = nullptr);
Value to_text(Work& work, Value value, const JsonStyle* json = nullptr);

}  // namespace onnxgrad::data::jinja
