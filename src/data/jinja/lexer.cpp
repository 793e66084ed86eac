// Splits a template into text and the tokens of its tags, and trims the white space around tags.
#include <algorithm>
#include <charconv>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "data/jinja/strings.hpp"
#include "data/jinja/syntax.hpp"

namespace onnxgrad::data::jinja {
namespace {

bool is_digit(char byte) { return byte >= '0' && byte <= '9'; }
bool is_initial(char byte) { return byte == '_' || ((byte | 32) >= 'a' && (byte | 32) <= 'z'); }

struct Lexer {
  std::string_view rest;
  std::vector<Token> tokens = {};
  int line = 1;
  char before = '\n';

  char peek(size_t ahead = 0) const { return ahead < rest.size() ? rest[ahead] : '\0'; }

  std::string_view skip(size_t bytes) {
    const std::string_view front = rest.substr(0, bytes);
    rest.remove_prefix(front.size());
    line += static_cast<int>(std::ranges::count(front, '\n'));
    if (!front.empty()) before = front.back();
    return front;
  }

  void skip_space() { skip(rest.size() - without_space(rest, kLeft).size()); }
  void symbol(size_t bytes) { tokens.push_back({Token::Symbol, line, std::string(skip(bytes))}); }

  /// What follows a backslash in a string, by Python's rules.
  std::string escape() {
    const char kind = peek();
    if (const size_t at = std::string_view("abtnvfr").find(kind); at != rest.npos)
      return skip(1), letter_of(static_cast<int32_t>('\a' + at));
    if (kind == '\n') return skip(1), "";
    if (kind == '\\' || kind == '\'' || kind == '"') return std::string(skip(1));
    if (kind == 'N' || (kind & 0x80) != 0)
      fail("the escape \"\\{}\" is not supported", first_letter(rest));
    const size_t width = kind == 'x' ? 2 : kind == 'u' ? 4 : kind == 'U' ? 8 : 0;
    if (width == 0 && (kind < '0' || kind > '7')) return "\\";
    if (width > 0) skip(1);
    const std::string_view digits = rest.substr(0, width > 0 ? width : 3);
    uint32_t code = 0;
    const size_t used =
        std::from_chars(digits.data(), digits.data() + digits.size(), code, width > 0 ? 16 : 8)
            .ptr -
        digits.data();
    if (used < width || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000))
      fail("the escape \"\\{}{}\" is not that of a character", kind, digits);
    return skip(used), letter_of(static_cast<int32_t>(code));
  }

  void string() {
    Token token{Token::String, line, ""};
    for (const char quote = skip(1)[0]; peek() != quote;) {
      if (rest.empty()) line = token.line, fail("a string is not closed");
      const char byte = skip(1)[0];
      token.text += byte == '\\' ? escape() : std::string(1, byte);
    }
    skip(1);
    tokens.push_back(std::move(token));
  }

  void number() {
    const auto digits_from = [&](size_t at) {
      while (is_digit(peek(at))) ++at;
      return at;
    };
    const size_t whole = digits_from(0);
    size_t end = whole;
    if (before != '.') {  // In x.0.1, both are indices.
      if (peek(end) == '.' && is_digit(peek(end + 1))) end = digits_from(end + 1);
      const size_t exponent = end + (peek(end + 1) == '-' || peek(end + 1) == '+' ? 2 : 1);
      if ((peek(end) | 32) == 'e' && is_digit(peek(exponent))) end = digits_from(exponent);
    }
    Value value = end == whole ? integer(0) : real(0);
    const auto result = end == whole
                            ? std::from_chars(rest.data(), rest.data() + end, value.integer)
                            : std::from_chars(rest.data(), rest.data() + end, value.real);
    if (result.ec != std::errc() || (end == whole && peek() == '0' && value.integer != 0))
      fail("the number {} is not supported", rest.substr(0, end));
    tokens.push_back({Token::Number, line, std::string(skip(end)), value});
  }

  /// Reads up to `closer`, and gives the sign before that, if any.
  char tag(std::string_view closer) {
    for (int brackets = 0;;) {
      skip_space();
      if (rest.empty()) fail("a tag is not closed");
      const char byte = peek();
      const bool is_sign = byte == '-' || (byte == '+' && closer == "%}");
      if (brackets == 0 && rest.substr(is_sign).starts_with(closer))
        return skip(is_sign), symbol(2), byte;
      brackets +=
          (byte == '(' || byte == '[' || byte == '{') - (byte == ')' || byte == ']' || byte == '}');
      size_t size = first_letter(rest).size();
      while (is_initial(byte) && (is_initial(peek(size)) || is_digit(peek(size)))) ++size;
      for (const char* pair : {"==", "!=", "<=", ">=", "//", "**"}) size += rest.starts_with(pair);
      if (rest.substr(0, size) == "raw" && tokens.back().text == "{%")
        fail("the statement \"raw\" is not supported");
      byte == '\'' || byte == '"' ? string() : is_digit(byte) ? number() : symbol(size);
    }
  }

  char comment() {
    const size_t end = rest.find("#}");
    if (end == rest.npos) fail("a comment is not closed");
    return skip(end + 2)[end == 0 ? 0 : end - 1];
  }

  void run() {
    while (!rest.empty()) {
      size_t open = 0;
      const auto opens = [](char byte) { return byte == '{' || byte == '%' || byte == '#'; };
      while (open < rest.size() && (rest[open] != '{' || !opens(peek(open + 1)))) ++open;
      const char kind = peek(open + 1), sign = peek(open + 2);
      std::string_view text = rest.substr(0, open);
      const size_t last_line = text.rfind('\n') + 1;
      if (sign == '-') {
        text = without_space(text, kRight);
      } else if (sign != '+' && (kind == '%' || kind == '#') && (last_line > 0 || before == '\n') &&
                 without_space(text.substr(last_line), kLeft).empty()) {
        text = text.substr(0, last_line);
      }
      if (!text.empty()) tokens.push_back({Token::Text, line, std::string(text)});
      skip(open);
      if (rest.empty()) break;
      kind == '#' ? static_cast<void>(skip(2)) : symbol(2);
      skip(sign == '-' || sign == '+');
      const char last_sign = kind == '#' ? comment() : tag(kind == '%' ? "%}" : "}}");
      if (last_sign == '-') skip_space();
      if (last_sign != '+' && kind != '{' && peek() == '\n') skip(1);
    }
    tokens.push_back({Token::End, line, ""});
  }
};

}  // namespace

bool Token::is_name() const { return type == Symbol && is_initial(text[0]); }

std::vector<Token> tokenize(std::string_view source) {
  if (source.size() > 1 << 20) fail("the template is longer than 1 MiB");
  if (!is_utf8(source)) fail("the template is not UTF-8");
  // All line ends become \n, and a last one is dropped.
  std::string text;
  for (size_t i = 0; i < source.size(); ++i) {
    if (source.substr(i, 2) != "\r\n") text += source[i] == '\r' ? '\n' : source[i];
  }
  if (text.ends_with('\n')) text.pop_back();
  Lexer lexer{text};
  try {
    lexer.run();
  } catch (const Error& error) {
    fail("line {}: {}", lexer.line, error.what());
  }
  return std::move(lexer.tokens);
}

}  // namespace onnxgrad::data::jinja
