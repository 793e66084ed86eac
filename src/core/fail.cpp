// Helpers for error messages: lists of names, and spelling suggestions.
#include "core/fail.hpp"

#include <algorithm>
#include <numeric>

#include "core/text.hpp"

namespace onnxgrad {
namespace {

/// The edit distance, counting insertions, deletions, substitutions and swaps of adjacent letters.
size_t edit_distance(const std::string& a, const std::string& b) {
  std::vector<size_t> before(b.size() + 1), last(b.size() + 1), row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    before.swap(last);
    last.swap(row);
    row[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      row[j] =
          std::min({last[j] + 1, row[j - 1] + 1, last[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        row[j] = std::min(row[j], before[j - 2] + 1);
    }
  }
  return row.back();
}

}  // namespace

void raise_error(fmt::string_view format, fmt::format_args arguments) {
  throw Error(printable(fmt::vformat(format, arguments)));
}

std::string quoted_list(const std::vector<std::string>& names) {
  constexpr size_t kMost = 8;
  std::string text = names.empty() ? "none" : "";
  for (size_t i = 0; i < names.size() && i < kMost; ++i) {
    text += fmt::format("{}\"{}\"", i == 0 ? "" : ", ", names[i]);
  }
  return names.size() > kMost ? fmt::format("{} and {} more", text, names.size() - kMost) : text;
}

std::string did_you_mean(std::string_view given, const std::vector<std::string>& names) {
  constexpr size_t kLongest = 256;
  const std::string typed = lowercase(given);
  size_t least = std::min<size_t>((typed.size() + 1) / 3, 3) + 1;
  const std::string* closest = nullptr;
  for (const std::string& name : names) {
    if (name == given || std::max(name.size(), typed.size()) > kLongest) continue;
    const bool is_part = typed.size() > 3 && (name.starts_with(typed) || name.ends_with(typed));
    const size_t distance = edit_distance(typed, lowercase(name));
    if (distance >= least && (!is_part || closest != nullptr)) continue;
    least = std::min(least, distance);
    closest = &name;
  }
  return closest == nullptr ? "" : fmt::format(". Did you mean \"{}\"?", *closest);
}

std::string choices_for(std::string_view given, const std::vector<std::string>& names) {
  return quoted_list(names) + did_you_mean(given, names);
}

}  // namespace onnxgrad
