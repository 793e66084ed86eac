// The "Precompiled" normalizer: SentencePiece's table of replacements, which T5, XLM-R and ALBERT
// carry in base64. It holds the byte size of a double-array trie (in the layout of Darts-clone),
// the trie, and the replacements with a NUL after each.
#include <utf8proc.h>

#include "core/text.hpp"
#include "data/tokenizer/stages.hpp"

namespace onnxgrad::data::tokenizing {
namespace {

std::string from_base64(std::string_view text) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::array<int, 256> values;
  values.fill(-1);
  for (int value = 0; value < 64; ++value) values[static_cast<uint8_t>(kDigits[value])] = value;
  while (text.ends_with('=')) text.remove_suffix(1);
  std::string bytes;
  uint32_t bits = 0, count = 0;
  for (const uint8_t digit : text) {
    if (values[digit] < 0) fail("\"precompiled_charsmap\" is not base64");
    bits = bits << 6 | values[digit];
    if ((count += 6) >= 8) bytes.push_back(static_cast<char>(bits >> (count -= 8)));
  }
  return bytes;
}

/// The end of the extended grapheme cluster that starts at `at`.
size_t grapheme_end(std::string_view text, size_t at) {
  // Of the marks that came with Unicode 17, only these are short enough to matter here.
  const auto known = [](int32_t code) {
    const bool is_mark = (code >= 0x1ACF && code <= 0x1ADD) || (code >= 0x1AE0 && code <= 0x1AEB);
    return is_mark ? 0x1ACE : stand_in(code);
  };
  int32_t state = 0;
  for (Letter last = letter_at(text, at); (at += last.size) < text.size();) {
    const Letter next = letter_at(text, at);
    if (last.size == 1 && next.size == 1 && last.code != '\r') break;
    if (utf8proc_grapheme_break_stateful(known(last.code), known(next.code), &state)) break;
    last = next;
  }
  return at;
}

class CharacterMap {
 public:
  explicit CharacterMap(std::string_view bytes) {
    const auto word_at = [&](size_t at) {
      if (at + 4 > bytes.size()) damaged();
      uint32_t word = 0;
      for (int i = 3; i >= 0; --i) word = word << 8 | static_cast<uint8_t>(bytes[at + i]);
      return word;
    };
    for (size_t i = 1, count = word_at(0) / 4; i <= count; ++i) units_.push_back(word_at(4 * i));
    replacements_ = bytes.substr(4 + 4 * units_.size());
    if (units_.empty() || !is_utf8(replacements_)) damaged();
  }

  /// SentencePiece takes the longest match. `tokenizers`, and so this, instead replaces a whole
  /// grapheme of under six bytes by the entry of its shortest prefix, and else goes by characters.
  Text operator()(Piece piece, Budget& budget) const {
    Text result;
    result.text.reserve(piece.text.size());
    const auto append = [&](std::string_view source, std::optional<std::string_view> replacement) {
      if (replacement) budget.spend_bytes(replacement->size());
      // What follows a deleted start takes over its offset.
      const bool is_head =
          piece.head > 0 && (result.text.empty() || source.data() < piece.text.data() + piece.head);
      result.text += replacement.value_or(source);
      if (is_head) result.head = result.text.size();
    };
    for (size_t at = 0; at < piece.text.size();) {
      const std::string_view grapheme = piece.text.substr(at, grapheme_end(piece.text, at) - at);
      at += grapheme.size();
      const auto whole = grapheme.size() < 6 ? find(grapheme) : std::nullopt;
      if (whole || grapheme.size() == letter_at(grapheme, 0).size) {
        append(grapheme, whole);
      } else {
        for_each_letter(grapheme,
                        [&](int32_t, std::string_view each) { append(each, find(each)); });
      }
    }
    return result;
  }

 private:
  [[noreturn]] static void damaged() { fail("\"precompiled_charsmap\" is damaged"); }

  uint32_t unit_at(size_t index) const {
    if (index >= units_.size()) damaged();
    return units_[index];
  }

  /// A unit has its label in the low byte, "a key ends here" in bit 8, and from bit 10 the offset
  /// of its children, which bit 9 scales by 256. A leaf has bit 31 set, and a value in the rest.
  std::optional<std::string_view> find(std::string_view key) const {
    const auto offset_of = [](uint32_t unit) { return unit >> 10 << ((unit & 0x200) ? 8 : 0); };
    size_t node = offset_of(units_[0]);
    for (const uint8_t byte : key) {
      const uint32_t unit = unit_at(node ^= byte);
      if (byte == 0 || (unit & 0x800000FF) != byte) break;
      node ^= offset_of(unit);
      if (unit & 0x100) {
        const size_t start = unit_at(node) & 0x7FFFFFFF;
        if (start > replacements_.size() || is_continuation(replacements_[start])) damaged();
        return replacements_.c_str() + start;
      }
    }
    return std::nullopt;
  }

  std::vector<uint32_t> units_;
  std::string replacements_;
};

}  // namespace

Normalizer make_precompiled(std::string_view base64) { return CharacterMap(from_base64(base64)); }

}  // namespace onnxgrad::data::tokenizing
