// Compiles regular expressions, and searches with a limit on backtracking.
#include "data/tokenizer/pattern.hpp"

#define ONIG_ESCAPE_UCHAR_COLLISION
#define ONIG_ESCAPE_REGEX_T_COLLISION
#include <oniguruma.h>

#include <mutex>

namespace onnxgrad::data::tokenizing {
namespace {

const OnigUChar* onig_bytes(std::string_view text) {
  return reinterpret_cast<const OnigUChar*>(text.data());
}

/// Oniguruma's own syntax, without callouts.
OnigSyntaxType* regex_syntax() {
  static OnigSyntaxType syntax = [] {
    OnigEncoding encoding = ONIG_ENCODING_UTF8;
    onig_initialize(&encoding, 1);
    OnigSyntaxType copy = *ONIG_SYNTAX_ONIGURUMA;
    copy.op2 &= ~(ONIG_SYN_OP2_QMARK_BRACE_CALLOUT_CONTENTS | ONIG_SYN_OP2_ASTERISK_CALLOUT_NAME);
    return copy;
  }();
  return &syntax;
}

std::shared_ptr<re_pattern_buffer> compile_regex(const std::string& source) {
  // The limit on backtracking does not count calls of groups, and \K lets matches overlap.
  for (size_t at = source.find('\\'); at != std::string::npos; at = source.find('\\', at + 2)) {
    if (source[at + 1] == 'g' || source[at + 1] == 'K')
      fail("the regular expression \"{}\" has \\{}, which is not supported", source,
           source[at + 1]);
  }
  static std::mutex mutex;  // Compiling fills some of Oniguruma's global tables.
  const std::lock_guard lock(mutex);
  OnigRegex regex = nullptr;
  OnigErrorInfo info{};
  const int status = onig_new(&regex, onig_bytes(source), onig_bytes(source) + source.size(),
                              ONIG_OPTION_NONE, ONIG_ENCODING_UTF8, regex_syntax(), &info);
  if (status != ONIG_NORMAL) {
    std::array<OnigUChar, 4 * ONIG_MAX_ERROR_MESSAGE_LEN> message{};
    const int size = onig_error_code_to_str(message.data(), status, &info);
    fail("the regular expression \"{}\" is not valid: {}", source,
         std::string(message.begin(), message.begin() + size));
  }
  return {regex, onig_free};
}

/// The text with stand-ins for recent characters, at the same offsets. Empty if it needs none.
std::string with_stand_ins(std::string_view text) {
  std::string copy;
  for_each_letter(text, [&](int32_t code, std::string_view bytes) {
    if (bytes.size() < 3 || stand_in(code) == code) return;
    if (copy.empty()) copy = text;
    std::string other;
    append_letter(stand_in(code), other);
    other.copy(&copy[bytes.data() - text.data()], other.size());
  });
  return copy;
}

}  // namespace

Pattern::Pattern(std::string source, bool is_regex) : source_(std::move(source)) {
  constexpr size_t kMaxBytes = 8192;
  if (source_.size() > kMaxBytes) fail("a pattern may have at most {} bytes", kMaxBytes);
  if (is_regex || source_.empty()) regex_ = compile_regex(source_);
}

Pattern::Pattern(Settings settings)
    : Pattern(settings[settings["Regex"] ? "Regex" : "String"].text(),
              static_cast<bool>(settings["Regex"])) {}

void Pattern::find_all(std::string_view text, Budget& budget, const Visit& visit) const {
  if (text.empty()) return;
  if (regex_) {
    const std::string copy = with_stand_ins(text);
    return search_all(copy.empty() ? text : copy, budget, visit);
  }
  for (size_t at = 0; (at = text.find(source_, at)) != std::string::npos; at += source_.size())
    visit(at, at + source_.size());
}

void Pattern::search_all(std::string_view text, Budget& budget, const Visit& visit) const {
  if (text.size() > 1 << 30) fail("the text is larger than 1 GiB");
  const auto free_region = [](OnigRegion* region) { onig_region_free(region, 1); };
  const std::unique_ptr<OnigRegion, decltype(free_region)> region(onig_region_new());
  const std::unique_ptr<OnigMatchParam, void (*)(OnigMatchParam*)> limits(onig_new_match_param(),
                                                                          onig_free_match_param);
  if (!region || !limits) fail("out of memory");
  onig_set_retry_limit_in_match_of_match_param(limits.get(), UINT32_MAX);
  onig_set_match_stack_limit_size_of_match_param(limits.get(), 3 * text.size() + (1 << 16));
  const OnigUChar *start = onig_bytes(text), *stop = start + text.size();

  // Oniguruma does not tell how much a search backtracked. So each gets a small allowance, and one
  // that exceeds it starts again with a larger one, which the budget pays for.
  const auto search = [&](size_t from) {
    for (size_t allowance = 256;; allowance *= 4) {
      onig_set_retry_limit_in_search_of_match_param(limits.get(), allowance);
      const int status = onig_search_with_param(regex_.get(), start, stop, start + from, stop,
                                                region.get(), ONIG_OPTION_NONE, limits.get());
      if (status >= ONIG_MISMATCH) return status >= 0;
      const bool is_over = status == ONIGERR_RETRY_LIMIT_IN_SEARCH_OVER ||
                           status == ONIGERR_RETRY_LIMIT_IN_MATCH_OVER;
      if (!is_over || !budget.spend(4 * allowance))
        fail("the regular expression \"{}\" backtracks too much on this text", source_);
    }
  };
  const auto is_boundary = [&](size_t at) {
    return at == text.size() || (at < text.size() && !is_continuation(text[at]));
  };
  for (size_t from = 0, last_end = SIZE_MAX; search(from);) {
    const size_t begin = region->beg[0], end = region->end[0];
    if (begin < from || end < begin || !is_boundary(begin) || !is_boundary(end))
      fail("the regular expression \"{}\" matches a part of a character", source_);
    if (end != last_end) {
      visit(begin, end);
      from = last_end = end;
    } else if (from < text.size()) {  // An empty match does not count right after another match.
      from += letter_at(text, from).size;
    } else {
      return;
    }
  }
}

}  // namespace onnxgrad::data::tokenizing
