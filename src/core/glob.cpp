// Shell patterns, which Windows has no function for. After a mismatch, only the last `*` is
// retried.
#include "core/text.hpp"

namespace onnxgrad {
namespace {

/// If the first element of `pattern` matches `letter`, how long that element is. Else 0.
size_t matching_element(std::string_view pattern, unsigned char letter) {
  if (pattern[0] == '?') return 1;
  if (pattern[0] == '\\' && pattern.size() > 1)
    return pattern[1] == static_cast<char>(letter) ? 2 : 0;
  const bool is_negated = pattern.starts_with("[!") || pattern.starts_with("[^");
  const size_t first = is_negated ? 2 : 1, end = pattern.find(']', first + 1);
  if (pattern[0] != '[' || end == std::string_view::npos)
    return pattern[0] == static_cast<char>(letter) ? 1 : 0;
  bool is_in_set = false;
  for (size_t at = first; at < end; ++at) {
    const unsigned char low = pattern[at];
    if (at + 2 < end && pattern[at + 1] == '-') at += 2;
    is_in_set = is_in_set || (low <= letter && letter <= static_cast<unsigned char>(pattern[at]));
  }
  return is_in_set != is_negated ? end + 1 : 0;
}

}  // namespace

bool matches_glob(std::string_view pattern, std::string_view name) {
  std::string_view after_star, retried;
  bool has_star = false;
  while (!name.empty()) {
    if (pattern.starts_with('*')) {
      after_star = pattern = pattern.substr(1);
      retried = name;
      has_star = true;
    } else if (const size_t size = pattern.empty() ? 0 : matching_element(pattern, name[0])) {
      pattern.remove_prefix(size);
      name.remove_prefix(1);
    } else if (has_star) {
      pattern = after_star;
      name = retried = retried.substr(1);
    } else {
      return false;
    }
  }
  return pattern.find_first_not_of('*') == std::string_view::npos;
}

}  // namespace onnxgrad
