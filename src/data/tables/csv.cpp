// A lenient CSV parser, for files as spreadsheets and people write them.
#include "data/tables/csv.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

#include "core/fail.hpp"
#include "core/platform/encodings.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"

namespace onnxgrad::data {
namespace {

constexpr size_t kMostColumns = size_t{1} << 20;
constexpr size_t kLongestNumber = 400;

std::optional<double> plain_number(std::string_view text) {
  double value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end() && std::isfinite(value) ? std::optional(value)
                                                                           : std::nullopt;
}

bool take_prefix(std::string_view& text, std::initializer_list<std::string_view> choices) {
  const auto* found = std::ranges::find_if(
      choices, [&](std::string_view prefix) { return text.starts_with(prefix); });
  if (found != choices.end()) text.remove_prefix(found->size());
  return found != choices.end();
}

/// Takes a currency's sign off either end.
bool take_currency(std::string_view& text) {
  for (const std::string_view sign :
       {"US$", "R$", "$", "€", "£", "¥", "₹", "₩", "USD", "EUR", "GBP", "CHF"}) {
    if (!text.starts_with(sign) && !text.ends_with(sign)) continue;
    text =
        trimmed(text.substr(text.starts_with(sign) ? sign.size() : 0, text.size() - sign.size()));
    return true;
  }
  return false;
}

std::string_view take_digits(std::string_view& text) {
  const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789"));
  text.remove_prefix(digits.size());
  return digits;
}

/// Scores a separator on the first rows: higher is likelier. Rows of more than one cell are grouped
/// by their number of cells. A group scores its fraction of numeric cells times its fraction of the
/// rows, and the best group counts.
double likeness_to_table(std::string_view text, char separator) {
  constexpr int kRows = 200;
  std::map<size_t, std::pair<double, double>> by_width;  // Rows, and numbers in them.
  CsvRows rows(text, separator);
  int count = 0;
  try {
    for (; count < kRows && rows.next(); ++count) {
      auto& [seen, numbers] = by_width[rows.cells().size()];
      ++seen;
      numbers += static_cast<double>(std::ranges::count_if(rows.cells(), is_number));
    }
  } catch (const Error&) {
    // Score the rows read so far. If this separator wins, the real read reports the error.
  }
  double best = 0;
  for (const auto& [width, found] : by_width) {
    // A little for each row, so that a table of text is still found.
    const double score = found.second / static_cast<double>(width) + 0.01 * found.first;
    if (width > 1) best = std::max(best, score / count);
  }
  return best;
}

}  // namespace

std::string_view decoded_text(std::string_view bytes, std::string& storage) {
  const bool is_wide = bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff");
  if (take_prefix(bytes, {"\xef\xbb\xbf"}) || (!is_wide && is_utf8(bytes))) return bytes;
  return storage = to_utf8(bytes, is_wide ? Encoding::Utf16 : Encoding::Windows1252);
}

bool CsvRows::next() {
  cells_.clear();
  while (cells_.empty() && !rest_.empty()) {
    unquoted_.clear();
    line_ = next_line_++;
    for (bool has_more = true; has_more; has_more = take_prefix(rest_, {{&separator_, 1}})) {
      if (cells_.size() == kMostColumns)
        fail("row {} is over the limit of {} columns", line_, kMostColumns);
      cells_.push_back(trimmed(take_cell()));
    }
    take_prefix(rest_, {"\r\n", "\n", "\r"});
    width_ = cells_.size();
    while (!cells_.empty() && cells_.back().empty()) cells_.pop_back();
  }
  return !cells_.empty();
}

std::string_view CsvRows::take_cell() {
  while (rest_.starts_with(' ')) rest_.remove_prefix(1);
  if (rest_.starts_with('"')) return take_quoted();
  size_t size = 0;
  while (size < rest_.size() && !ends_cell(rest_[size])) ++size;
  const std::string_view cell = rest_.substr(0, size);
  rest_.remove_prefix(size);
  return cell;
}

std::string_view CsvRows::take_quoted() {
  std::string& cell = unquoted_.emplace_back();
  for (rest_.remove_prefix(1);; cell += '"') {
    const size_t close = rest_.find('"');
    if (close == std::string_view::npos)
      fail("row {}, column {}: its quote is never closed", line_, cells_.size() + 1);
    cell += rest_.substr(0, close);
    rest_.remove_prefix(close + 1);
    if (!take_prefix(rest_, {"\""})) break;
  }
  next_line_ += std::ranges::count(cell, '\n');
  for (; !rest_.empty() && !ends_cell(rest_[0]); rest_.remove_prefix(1)) cell += rest_[0];
  return cell;
}

std::optional<double> number_in_cell(std::string_view cell, char mark) {
  if (cell.size() > kLongestNumber) return std::nullopt;
  if (const auto value = mark == '.' ? plain_number(cell) : std::nullopt) return value;
  if (cell.find_first_of("0123456789") == std::string_view::npos)
    return cell.size() > 3 ? flag_in_cell(cell) : std::nullopt;
  // Accountants put a negative amount in brackets.
  const bool is_bracketed = cell.starts_with('(') && cell.ends_with(')');
  if (is_bracketed) cell = cell.substr(1, cell.size() - 2);
  const bool is_percentage = cell.ends_with('%');
  if (is_percentage) cell = trimmed(cell.substr(0, cell.size() - 1));
  std::string plain = is_bracketed || take_prefix(cell, {"-", "\u2212"}) ? "-" : "";
  const bool is_money = take_currency(cell);
  if (is_bracketed && !is_money && cell.find_first_of(".,") == std::string_view::npos)
    return std::nullopt;
  if (plain.empty() && is_money && take_prefix(cell, {"-", "\u2212"})) plain = "-";
  if (plain.empty()) take_prefix(cell, {"+"});
  const std::string_view lead = take_digits(cell);
  plain += lead;
  const bool may_group = !lead.empty() && lead.size() <= 3 && lead[0] != '0';
  while (may_group &&
         take_prefix(cell, {mark == '.' ? "," : ".", " ", "'", "\u00A0", "\u202F", "\u2019"})) {
    const std::string_view group = take_digits(cell);
    if (group.size() != 3) return std::nullopt;
    plain += group;
  }
  if (take_prefix(cell, {{&mark, 1}})) plain.append(".").append(take_digits(cell));
  if (is_percentage) return cell.empty() ? plain_number(plain + "e-2") : std::nullopt;
  if (take_prefix(cell, {"e", "E"})) {
    plain += take_prefix(cell, {"\u2212"}) ? "e-" : "e";
  } else if (!cell.empty()) {
    return std::nullopt;
  }
  return plain_number(plain.append(cell));
}

bool is_number(std::string_view cell) {
  return number_in_cell(cell, '.') || number_in_cell(cell, ',');
}

bool is_gap(std::string_view cell) {
  return cell.size() <= 7 &&
         contains(std::array<std::string_view, 18>{"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan",
                                                   "-nan", "nat", "null", "none", "missing", "\\n",
                                                   "?", ".", "-", "--", "—"},
                  lowercase(cell));
}

std::optional<double> flag_in_cell(std::string_view cell) {
  const std::string word = lowercase(cell);
  if (contains(std::array{"true", "yes", "t", "y"}, word)) return 1;
  return contains(std::array{"false", "no", "f", "n"}, word) ? std::optional(0.0) : std::nullopt;
}

char find_separator(std::string_view text) {
  char best = ',';
  double most = 0;
  // A comma can also be a decimal mark, and a space can follow any separator, so they lose ties.
  for (const char separator : {'\t', ';', '|', ',', ':', ' '}) {
    const double likeness = likeness_to_table(text, separator);
    if (likeness > most) best = separator;
    most = std::max(most, likeness);
  }
  return best;
}

}  // namespace onnxgrad::data
