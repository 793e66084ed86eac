// Character properties from utf8proc, corrected by the tables of unicode_versions.hpp.
#include "data/tokenizer/unicode.hpp"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "data/tokenizer/unicode_versions.hpp"

namespace onnxgrad::data::tokenizing {
namespace {

const CodeRange* range_of(std::span<const CodeRange> table, int32_t code) {
  if (code < table.front().first) return nullptr;
  const auto range = std::partition_point(table.begin(), table.end(),
                                          [&](const CodeRange& each) { return each.last < code; });
  return range != table.end() && range->first <= code ? &*range : nullptr;
}

uint8_t traits_of_category(utf8proc_category_t category) {
  const std::string_view name = "CnLuLlLtLmLoMnMcMeNdNlNoPcPdPsPePiPfPoSmScSkSoZsZlZpCcCfCsCo";
  const char minor = name[2 * category + 1];
  switch (name[2 * category]) {
    case 'L': return kWord;
    case 'M': return kWord | kMark | (minor == 'n' ? kNonspacing : 0);
    case 'N': return kNumber | (minor == 'o' ? 0 : kWord);
    case 'P': return kPunctuation | (minor == 'c' ? kWord : 0);
    case 'Z': return kSpace;
    case 'C': return minor == 'n' ? 0 : kControl;
    default: return 0;
  }
}

uint8_t traits_of(int32_t code) {
  if (const CodeRange* range = range_of(kTraitExceptions, code)) return range->value;
  const int32_t known = stand_in(code);
  const uint8_t traits = traits_of_category(utf8proc_category(known));
  return known == code ? traits : kUnaffected | (traits & (kWord | kNumber));
}

int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

/// Puts decomposed characters in canonical order, composes them if asked, and moves them to `out`.
/// utf8proc's own ordering is quadratic in a run of marks.
void flush_decomposed(std::vector<int32_t>& codes, bool is_composed, std::string& out) {
  const auto is_before = [](int32_t a, int32_t b) {
    return combining_class(a) < combining_class(b);
  };
  for (auto run = codes.begin(); run != codes.end();) {
    const auto end = std::find_if_not(run, codes.end(), combining_class);
    if (end - run > 1) std::stable_sort(run, end, is_before);
    run = end == codes.end() ? end : end + 1;
  }
  if (is_composed) {
    const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), options));
  }
  for (const int32_t code : codes) append_letter(code, out);
  codes.clear();
}

/// Visible bytes of Latin-1 stand for themselves, and the others take U+0100 and up, in order.
struct ByteAlphabet {
  std::array<int16_t, 256> code_of{};
  std::array<int16_t, 0x144> byte_of{};

  constexpr ByteAlphabet() {
    byte_of.fill(-1);
    for (int16_t byte = 0, spare = 0x100; byte < 256; ++byte) {
      const bool is_visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      code_of[byte] = is_visible ? byte : spare++;
      byte_of[code_of[byte]] = byte;
    }
  }
};
constexpr ByteAlphabet kByteAlphabet;

}  // namespace

void append_letter(int32_t code, std::string& out) {
  if (code < 0x80) return out.push_back(static_cast<char>(code));
  const int rest = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  out.push_back(static_cast<char>(0xFF80 >> rest | code >> 6 * rest));
  for (int i = rest - 1; i >= 0; --i) out.push_back(static_cast<char>(0x80 | (code >> 6 * i & 63)));
}

bool has(int32_t code, Trait trait) {
  static const std::vector<uint8_t> common = [] {
    std::vector<uint8_t> traits(0x10000);
    for (int32_t each = 0; each < std::ssize(traits); ++each) traits[each] = traits_of(each);
    return traits;
  }();
  return ((code < 0x10000 ? common[code] : traits_of(code)) & trait) != 0;
}

size_t skip_spaces(std::string_view text, size_t at) {
  while (at < text.size() && has(letter_at(text, at).code, kSpace)) at += letter_at(text, at).size;
  return at;
}

size_t skip_spaces_back(std::string_view text, size_t end, size_t floor) {
  while (end > floor && has(letter_before(text, end).code, kSpace))
    end -= letter_before(text, end).size;
  return std::max(end, floor);
}

int32_t stand_in(int32_t code) {
  const CodeRange* range = range_of(kStandIns, code);
  return range == nullptr ? code : range->value;
}

void append_lowercase(std::string_view text, std::string& out) {
  for_each_letter(text, [&](int32_t code, std::string_view) {
    if (code < 0x80) {
      out.push_back(static_cast<char>(code >= 'A' && code <= 'Z' ? code + 32 : code));
    } else if (code == 0x130) {  // İ alone becomes two characters.
      out += "i\u0307";
    } else {
      const CodeRange* range = range_of(kRecentCapitals, code);
      append_letter(range ? range->value + code - range->first : utf8proc_tolower(code), out);
    }
  });
}

void append_normal_form(std::string_view text, NormalForm form, std::string& out) {
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE |
                                                      (form.is_compatible ? UTF8PROC_COMPAT : 0));
  std::vector<int32_t> pending;
  for (size_t at = 0; at < text.size();) {
    const auto [code, size] = letter_at(text, at);
    at += size;
    // ASCII composes only with a mark that follows it.
    const bool is_final =
        size == 1 ? at == text.size() || (text[at] & 0x80) == 0 : has(code, kUnaffected);
    if (is_final) {
      if (!pending.empty()) flush_decomposed(pending, form.is_composed, out);
      append_letter(code, out);
    } else {
      std::array<int32_t, 18> parts;  // The length of the longest decomposition, that of U+FDFA.
      const auto count =
          utf8proc_decompose_char(code, parts.data(), parts.size(), options, nullptr);
      pending.insert(pending.end(), parts.begin(), parts.begin() + count);
    }
  }
  if (!pending.empty()) flush_decomposed(pending, form.is_composed, out);
}

void append_byte_letters(std::string_view bytes, std::string& out) {
  for (const uint8_t byte : bytes) append_letter(kByteAlphabet.code_of[byte], out);
}

void append_letter_bytes(std::string_view token, std::string& out) {
  const size_t start = out.size();
  bool is_foreign = false;
  for_each_letter(token, [&](int32_t code, std::string_view) {
    const int byte = code < std::ssize(kByteAlphabet.byte_of) ? kByteAlphabet.byte_of[code] : -1;
    is_foreign |= byte < 0;
    out.push_back(static_cast<char>(byte));
  });
  if (is_foreign) out.replace(start, std::string::npos, token);
}

std::string repaired(std::string_view bytes) {
  std::string text;
  for (size_t at = 0, good = 1; at < bytes.size(); at += good) {
    const uint8_t lead = bytes[at];
    const size_t size = lead < 0x80                  ? 1
                        : lead < 0xC2 || lead > 0xF4 ? 0
                                                     : 2 + (lead >= 0xE0) + (lead >= 0xF0);
    // The second byte's range rules out overlong forms, surrogates, and codes past U+10FFFF.
    uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    for (good = 1; good < size && at + good < bytes.size(); ++good, low = 0x80, high = 0xBF) {
      const uint8_t byte = bytes[at + good];
      if (byte < low || byte > high) break;
    }
    text += good == size ? bytes.substr(at, size) : kReplacementCharacter;
  }
  return text;
}

}  // namespace onnxgrad::data::tokenizing
