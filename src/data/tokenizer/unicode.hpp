// Characters as the `tokenizers` library sees them: their classes, case and normal forms, and
// GPT-2's alphabet of bytes. Text must be valid UTF-8, but where a function says otherwise.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace onnxgrad::data::tokenizing {

constexpr std::string_view kReplacementCharacter = "\uFFFD";

struct Letter {
  int32_t code;
  size_t size;
};

inline Letter letter_at(std::string_view text, size_t at) {
  const uint8_t lead = text[at];
  if (lead < 0x80) return {lead, 1};
  const size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  int32_t code = lead & (0x7F >> size);
  for (size_t i = 1; i < size; ++i) code = code << 6 | (text[at + i] & 0x3F);
  return {code, size};
}

inline bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

inline Letter letter_before(std::string_view text, size_t end) {
  while (is_continuation(text[--end])) continue;
  return letter_at(text, end);
}

/// Calls `visit(code, bytes)`.
template <class Visit>
void for_each_letter(std::string_view text, const Visit& visit) {
  for (size_t at = 0; at < text.size();) {
    const Letter letter = letter_at(text, at);
    visit(letter.code, std::string_view(text.data() + at, letter.size));
    at += letter.size;
  }
}

void append_letter(int32_t code, std::string& out);

enum Trait : uint8_t {
  kSpace = 1,
  kNumber = 2,
  kWord = 4,          // As \w.
  kPunctuation = 8,   // With all of ASCII's symbols.
  kControl = 16,      // Also formatting and private use.
  kMark = 32,         // Any combining mark.
  kNonspacing = 64,   // The marks that BERT strips.
  kUnaffected = 128,  // Normal forms take it for a starter that never composes or decomposes.
};
bool has(int32_t code, Trait trait);

/// The end of the white space that starts at `at`.
size_t skip_spaces(std::string_view text, size_t at);
/// The start of the white space that ends at `end`, but at least `floor`.
size_t skip_spaces_back(std::string_view text, size_t end, size_t floor = 0);

/// For a character that older libraries do not know, an old one of the same general category and
/// the same length in UTF-8. Any other stands for itself.
int32_t stand_in(int32_t code);

void append_lowercase(std::string_view text, std::string& out);

struct NormalForm {
  bool is_composed, is_compatible;
};
void append_normal_form(std::string_view text, NormalForm form, std::string& out);

/// Writes each byte as a visible character, such as Ġ for a space.
void append_byte_letters(std::string_view bytes, std::string& out);
/// The reverse, which need not give UTF-8. A token with another character is appended as it is.
void append_letter_bytes(std::string_view token, std::string& out);

/// Puts U+FFFD for each maximal invalid subpart of any bytes, as Unicode's chapter 3 recommends.
std::string repaired(std::string_view bytes);

}  // namespace onnxgrad::data::tokenizing
