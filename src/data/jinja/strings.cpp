// The methods of Python's strings that templates use: searching, stripping, splitting and case.
#include "data/jinja/strings.hpp"

#include <utf8proc.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "core/fail.hpp"

namespace onnxgrad::data::jinja {
namespace {

bool starts_letter(char byte) { return (byte & 0xC0) != 0x80; }

bool is_space(std::string_view letter) {
  const int32_t code = code_of(letter);
  if (code < 0x80) return (code >= '\t' && code <= '\r') || (code >= 0x1C && code <= ' ');
  return code == 0x85 || code == 0x2028 || code == 0x2029 ||
         utf8proc_category(code) == UTF8PROC_CATEGORY_ZS;
}

template <class Test>
std::string_view without(std::string_view text, Ends ends, const Test& is_unwanted) {
  while ((ends & kLeft) != 0 && !text.empty() && is_unwanted(first_letter(text)))
    text.remove_prefix(first_letter(text).size());
  while ((ends & kRight) != 0 && !text.empty()) {
    size_t last = text.size() - 1;
    while (!starts_letter(text[last])) --last;
    if (!is_unwanted(text.substr(last))) break;
    text = text.substr(0, last);
  }
  return text;
}

/// Unicode's full case mapping. A letter that grows in upper case, as ß does, also grows when it
/// is case-folded, and into the same letters.
std::string in_case(int32_t code, Case wanted) {
  if (wanted == Case::Lower && code == U'Σ') fail("the lower case of \"Σ\" is not supported");
  if (wanted == Case::Lower) return code == U'İ' ? "i\u0307" : letter_of(utf8proc_tolower(code));
  int32_t folded[4];
  const auto count = utf8proc_decompose_char(code, folded, 4, UTF8PROC_CASEFOLD, nullptr);
  if (count == 1 || utf8proc_category(code) == UTF8PROC_CATEGORY_LU)
    return letter_of(wanted == Case::Upper ? utf8proc_toupper(code) : utf8proc_totitle(code));
  if (wanted != Case::Upper) fail("the title case of \"{}\" is not supported", letter_of(code));
  std::string upper;
  for (const int32_t part : std::span(folded, count)) upper += letter_of(utf8proc_toupper(part));
  return upper;
}

}  // namespace

std::string_view first_letter(std::string_view text) {
  size_t size = 1;
  while (size < text.size() && !starts_letter(text[size])) ++size;
  return text.substr(0, size);
}

int32_t code_of(std::string_view letter) {
  if (letter.size() == 1) return letter[0];
  int32_t code = 0;
  utf8proc_iterate(reinterpret_cast<const uint8_t*>(letter.data()), std::ssize(letter), &code);
  return code;
}

std::string letter_of(int32_t code) {
  uint8_t bytes[4];
  return {bytes, bytes + utf8proc_encode_char(code, bytes)};
}

int64_t count_letters(Work& work, std::string_view text) {
  work.scan(text.size());
  return std::ranges::count_if(text, [](char byte) { return starts_letter(byte); });
}

std::string_view letters_at(std::string_view text, int64_t first, int64_t count) {
  const auto skip = [&](size_t at, int64_t letters) {
    while (at < text.size() && (!starts_letter(text[at]) || letters-- > 0)) ++at;
    return at;
  };
  const size_t start = skip(0, first);
  return text.substr(start, skip(start, count) - start);
}

size_t find_text(Work& work, std::string_view text, std::string_view part, size_t from) {
  while (!part.empty()) {
    const size_t next = text.find(part[0], from);
    work.scan(std::min(next, text.size()) - from + part.size());
    if (next == text.npos || text.substr(next).starts_with(part)) return next;
    from = next + 1;
  }
  return from;
}

std::string_view without_space(std::string_view text, Ends ends) {
  return without(text, ends, is_space);
}

Value strip(Work& work, Value string, Value letters, Ends ends) {
  const bool is_plain = letters.kind == Kind::None;
  const std::string_view unwanted = is_plain ? "" : as_text(letters);
  return with_text(string, without(string.text(), ends, [&](std::string_view letter) {
                     work.spend(1);
                     return is_plain ? is_space(letter)
                                     : find_text(work, unwanted, letter) != letter.npos;
                   }));
}

Value split(Work& work, std::string_view text, Value separator, int64_t most) {
  const bool is_plain = separator.kind == Kind::None;
  if (!is_plain && as_text(separator).empty())
    fail("splitting at or replacing \"\" is not supported");
  if (is_plain) work.spend(text.size());
  std::vector<Value> parts;
  while (!is_plain || !(text = without_space(text, kLeft)).empty()) {
    size_t end = text.npos;
    if (std::ssize(parts) != most) {
      const auto is_ink = [](std::string_view letter) { return !is_space(letter); };
      end = is_plain ? text.size() - without(text, kLeft, is_ink).size()
                     : find_text(work, text, separator.text());
    }
    parts.push_back(text_view(text.substr(0, end)));
    work.fit(parts.size() * sizeof(Value));
    if (end == text.npos) break;
    text.remove_prefix(end + (is_plain ? 0 : separator.size));
  }
  return work.list(parts);
}

Value join(Work& work, Values parts, std::string_view separator) {
  std::string text;
  for (const Value& part : parts) {
    if (&part != parts.data()) work.append(text, separator);
    print(work, text, part);
  }
  return work.text(text);
}

Value recased(Work& work, Value string, Case wanted) {
  std::string text;
  bool is_start = true;
  for (std::string_view rest = string.text(), letter; !rest.empty();) {
    rest.remove_prefix((letter = first_letter(rest)).size());
    const Case at_start = wanted == Case::Title ? Case::Upper : wanted;
    work.append(
        text, in_case(code_of(letter), is_start || wanted == Case::Upper ? at_start : Case::Lower));
    is_start = wanted == Case::Title && (is_space(letter) || letter.find_first_of("-({[<") == 0);
  }
  return wanted == Case::Title ? work.text(text) : with_text(string, work.text(text).text());
}

Value with_text(Value string, std::string_view text) {
  string.chars = text.data();
  string.size = text.size();
  return string;
}

Value escaped(Work& work, Value string) {
  if (std::exchange(string.is_safe, true)) return string;
  constexpr std::string_view kSpecial = "&<>'\"",
                             kCodes[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  std::string text;
  for (const char& byte : string.text()) {
    const size_t which = kSpecial.find(byte);
    work.append(text, which == kSpecial.npos ? std::string_view(&byte, 1) : kCodes[which]);
  }
  return with_text(string, work.text(text).text());
}

}  // namespace onnxgrad::data::jinja
