// Checking and tidying text.
#include "core/text.hpp"

#include <fmt/format.h>
#include <utf8proc.h>

#include <algorithm>
#include <cstdlib>
#include <memory>

namespace onnxgrad {
namespace {

struct Letter {
  int32_t code = 0;
  size_t bytes = 0;  // 0 if the text does not start with UTF-8.
};

const uint8_t* bytes_in(std::string_view text) {
  return reinterpret_cast<const uint8_t*>(text.data());
}

Letter first_letter(std::string_view text) {
  Letter letter;
  letter.bytes =
      std::max<ptrdiff_t>(utf8proc_iterate(bytes_in(text), std::ssize(text), &letter.code), 0);
  return letter;
}

/// The last two ranges are Unicode's bidirectional controls.
bool is_control(int32_t code) {
  return code < 0x20 || (code >= 0x7F && code < 0xA0) || (code >= 0x202A && code <= 0x202E) ||
         (code >= 0x2066 && code <= 0x2069);
}

}  // namespace

bool is_utf8(std::string_view text) {
  for (size_t bytes = 0; !text.empty(); text.remove_prefix(bytes)) {
    bytes = first_letter(text).bytes;
    if (bytes == 0) return false;
  }
  return true;
}

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const Letter letter = first_letter(text);
    const bool is_plain = letter.bytes > 0 && !is_control(letter.code);
    shown += is_plain ? text.substr(0, letter.bytes)
                      : fmt::format("\\x{:02x}", static_cast<uint8_t>(text[0]));
    text.remove_prefix(is_plain ? letter.bytes : 1);
  }
  return shown;
}

static std::string mapped(std::string_view text, int options) {
  if (std::ranges::all_of(text, [](uint8_t byte) { return byte < 0x80; })) return std::string(text);
  uint8_t* result = nullptr;
  const ptrdiff_t size = utf8proc_map(bytes_in(text), std::ssize(text), &result,
                                      static_cast<utf8proc_option_t>(options));
  const std::unique_ptr<void, void (*)(void*)> owner(result, std::free);
  return size < 0 ? std::string(text) : std::string(result, result + size);
}

std::string composed(std::string_view text) { return mapped(text, UTF8PROC_COMPOSE); }

std::string folded(std::string_view text) {
  if (text.size() > 1 && text.ends_with('.')) text.remove_suffix(1);
  return lowercase(mapped(text, UTF8PROC_COMPOSE | UTF8PROC_COMPAT | UTF8PROC_CASEFOLD));
}

int64_t text_code(std::string_view text) {
  return static_cast<int64_t>(std::hash<std::string_view>()(text == "nan" ? "" : text) >> 1);
}

std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return lower;
}

std::string_view trimmed(std::string_view text) {
  const auto is_ink = [](char letter) { return letter > ' ' && letter < 0x7F; };
  for (size_t size = 0; size != text.size() && !text.empty();) {
    if (is_ink(text.front()) && is_ink(text.back())) break;
    size = text.size();
    for (const std::string_view space :
         {" ", "\t", "\r", "\n", "\x1A", "\u00A0", "\u202F", "\u200B", "\uFEFF"}) {
      if (text.starts_with(space)) text.remove_prefix(space.size());
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
  }
  return text;
}

std::string take_until(std::string& text, char separator) {
  const size_t end = text.find(separator);
  std::string front = text.substr(0, end);
  text.erase(0, end == std::string::npos ? end : end + 1);
  return front;
}

}  // namespace onnxgrad
