// Prints values as Python's str, repr and json.dumps do.
#include <utf8proc.h>

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "data/jinja/strings.hpp"

namespace onnxgrad::data::jinja {
namespace {

/// Writes repr(value), or JSON if there is a style.
struct Printer {
  Work& work;
  std::string& out;
  const JsonStyle* json;

  void put(std::string_view text) { work.append(out, text); }

  /// Empty if the letter stands for itself.
  std::string escape_of(int32_t code, char quote) const {
    if (code == quote || code == '\\') return {'\\', static_cast<char>(code)};
    if (code == '\n' || code == '\t' || code == '\r' || (json && (code == '\b' || code == '\f')))
      return {'\\', "btnvfr"[code - '\b']};
    if (json) {
      if (code >= ' ' && !json->ensure_ascii) return "";
      if (code <= 0xFFFF) return fmt::format("\\u{:04x}", code);
      return fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));
    }
    const utf8proc_category_t category = utf8proc_category(code);
    if (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS) return "";
    if (code <= 0xFF) return fmt::format("\\x{:02x}", code);
    return code <= 0xFFFF ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
  }

  void quoted(std::string_view text) {
    const bool is_double = json || (text.find('\'') != text.npos && text.find('"') == text.npos);
    const char quote = is_double ? '"' : '\'';
    out += quote;
    while (true) {
      const auto plain = std::ranges::find_if(text, [&](char byte) {
        return byte < ' ' || byte > '~' || byte == quote || byte == '\\';
      });
      put({text.begin(), plain});
      if (plain == text.end()) break;
      const std::string_view letter = first_letter({plain, text.end()});
      const std::string escape = escape_of(code_of(letter), quote);
      put(escape.empty() ? letter : escape);
      text = {plain + letter.size(), text.end()};
    }
    out += quote;
  }

  void number(double value) {
    if (std::isnan(value)) return put(json ? "NaN" : "nan");
    if (json && std::isinf(value)) return put(value < 0 ? "-Infinity" : "Infinity");
    const std::string shortest = fmt::format("{}", value);
    put(shortest);
    if (shortest.find_first_of(".en") == shortest.npos) put(".0");
  }

  void new_line(int depth) {
    if (!json || !json->indent) return;
    put("\n");
    for (int i = 0; i < depth; ++i) put(*json->indent);
  }

  void key(Value name, int depth) {
    const bool needs_quotes = json && name.kind != Kind::String;
    if (json && name.kind > Kind::String) cannot("make a JSON key of", name);
    if (needs_quotes) put("\"");
    write(name, depth);
    if (needs_quotes) put("\"");
    put(json ? json->colon : ": ");
  }

  void container(Value value, int depth) {
    if (depth > kMaxNesting) fail("values are nested too deeply");
    const bool is_dict = value.kind == Kind::Dict, is_tuple = value.kind == Kind::Tuple && !json;
    std::vector<const Value*> entries;
    work.spend(value.size);
    for (size_t i = 0; i < value.size; i += is_dict ? 2 : 1) entries.push_back(&value.first[i]);
    if (is_dict && json && json->sort_keys)
      std::ranges::stable_sort(entries, [&](auto a, auto b) { return order(work, *a, *b) < 0; });
    put(is_dict ? "{" : is_tuple ? "(" : "[");
    for (const Value* entry : entries) {
      if (entry != entries[0]) put(json ? json->comma : ", ");
      new_line(depth + 1);
      if (is_dict) key(*entry++, depth + 1);
      write(*entry, depth + 1);
    }
    if (value.size > 0) new_line(depth);
    put(is_dict ? "}" : !is_tuple ? "]" : value.size == 1 ? ",)" : ")");
  }

  void write(Value value, int depth) {
    if (value.kind == Kind::String && value.is_safe && !json)
      return put("Markup("), quoted(value.text()), put(")");
    if (value.kind == Kind::String) return quoted(value.text());
    if (value.kind == Kind::Undefined && !json) return put("Undefined");
    if (value.kind == Kind::None) return put(json ? "null" : "None");
    if (value.kind == Kind::Bool && json) return put(is_true(value) ? "true" : "false");
    if (value.kind == Kind::Bool) return put(is_true(value) ? "True" : "False");
    if (value.kind == Kind::Int) return put(std::to_string(value.integer));
    if (value.kind == Kind::Float) return number(value.real);
    if (value.kind == Kind::Dict || value.is_array()) return container(value, depth);
    cannot(json ? "make JSON of" : "print", value);
  }
};

}  // namespace

void print(Work& work, std::string& out, Value value, const JsonStyle* json) {
  if (!json && value.kind == Kind::String) return work.append(out, value.text());
  if (!json && value.kind == Kind::Undefined) return work.spend(1);
  Printer{work, out, json}.write(value, 0);
}

Value to_text(Work& work, Value value, const JsonStyle* json) {
  if (!json && value.kind == Kind::String) return value;
  std::string text;
  print(work, text, value, json);
  return work.text(text);
}

}  // namespace onnxgrad::data::jinja
