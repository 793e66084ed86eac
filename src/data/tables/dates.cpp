// std::get_time does the parsing, and this tries the usual formats on it.
#include "data/tables/dates.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <iomanip>
#include <sstream>

#include "core/platform/threads.hpp"
#include "core/text.hpp"

namespace onnxgrad::data {
namespace {

constexpr std::array kDateFormats{"%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y",
                                  "%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d-%m-%Y",
                                  "%m-%d-%Y", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%b %d, %Y",
                                  "%b %d %Y", "%b %Y",    "%Y-%m"};

/// Takes what `format` reads off the front of `text`.
bool take_time(std::string_view& text, const char* format, std::tm& time) {
  std::istringstream& stream = per_thread([] {
    std::istringstream made;
    made.imbue(std::locale::classic());
    return made;
  });
  stream.clear();
  // Without a letter at its end, a text that ends before the format does would pass.
  stream.str(std::string(text) + '!');
  if (!(stream >> std::get_time(&time, format))) return false;
  text.remove_prefix(std::min<size_t>(stream.tellg(), text.size()));
  return true;
}

/// Such as "T12:30:05.25+01:00" or " 1:30 PM", in days. The zone is passed over, since the local
/// hour is what a daily pattern follows.
std::optional<double> time_of_day(std::string_view text) {
  if (text.empty()) return 0;
  if (text.find_first_of("T ,") != 0) return std::nullopt;
  text = trimmed(text.substr(1));
  std::tm time{};
  if (!take_time(text, "%H:%M", time) || (text.starts_with(':') && !take_time(text, ":%S", time)))
    return std::nullopt;
  const std::string rest =
      lowercase(text.substr(std::min(text.find_first_not_of(" .0123456789"), text.size())));
  if (rest == "am" || rest == "pm") {
    time.tm_hour = time.tm_hour % 12 + (rest == "pm" ? 12 : 0);
  } else if (rest != "utc" && rest.find_first_not_of("z+-:0123456789") != std::string::npos) {
    return std::nullopt;
  }
  return (time.tm_hour * 3600 + time.tm_min * 60 + time.tm_sec) / 86400.0;
}

}  // namespace

std::optional<double> date_in_cell(std::string_view cell, const std::string& format) {
  using namespace std::chrono;
  std::tm time{};
  time.tm_mday = 1;
  if (cell.size() > 64 || !take_time(cell, format.c_str(), time)) return std::nullopt;
  const year_month_day date = year(time.tm_year + 1900) / (time.tm_mon + 1) / time.tm_mday;
  const std::optional<double> fraction = time_of_day(cell);
  // %Y also takes fewer digits than four, and a range such as 1000-2 is no date.
  if (!fraction || !date.ok() || date.year() < year(1500) || date.year() > year(2500))
    return std::nullopt;
  return static_cast<double>(sys_days(date).time_since_epoch().count()) + *fraction;
}

std::vector<std::string> date_formats_of(const std::vector<std::string_view>& cells) {
  std::vector<std::string> formats;
  std::vector<double> earlier;
  for (const std::string format : kDateFormats) {
    std::vector<double> days;
    for (const std::string_view cell : cells) {
      const std::optional<double> day = date_in_cell(cell, format);
      if (!day) break;
      days.push_back(*day);
    }
    if (days.size() < cells.size() || days == earlier) continue;
    formats.push_back(format);
    earlier = std::move(days);
  }
  return formats;
}

std::string date_text(double days) {
  using namespace std::chrono;
  const sys_time<minutes> time(minutes(std::llround(days * 1440)));
  const sys_days day = floor<std::chrono::days>(time);
  const year_month_day date(day);
  const int64_t rest = (time - day).count();
  return fmt::format("{}-{:02}-{:02}{}", static_cast<int>(date.year()),
                     static_cast<unsigned>(date.month()), static_cast<unsigned>(date.day()),
                     rest > 0 ? fmt::format(" {:02}:{:02}", rest / 60, rest % 60) : "");
}

}  // namespace onnxgrad::data
