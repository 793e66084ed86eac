// HTML, with charts in SVG.
#include "train/report/html.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "core/text.hpp"

namespace onnxgrad::html {
namespace {

constexpr size_t kMostClasses = 30;
constexpr double kLeft = 62, kRight = 466, kTop = 34, kBottom = 236;

constexpr const char* kStyle = R"(
:root { color-scheme: light dark; --ink: #1c2430; --faint: #667085; --line: #e1e5eb; --paper: #fff;
        --c0: #2563c9; --c1: #d9730d; --c2: #1a8f5c }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e4e8ee; --faint: #98a2b3; --line: #303844; --paper: #14181e; --c0: #6ea3f5 } }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper);
       max-width: 1000px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.5rem } h2 { font-size: 1.15rem; margin: 2rem 0 .2rem }
p { color: var(--faint); margin: 0 0 .6rem } div { overflow-x: auto }
svg { width: 490px; max-width: 100% } text { fill: var(--faint); font-size: 12px }
text.title { fill: var(--ink); font-size: 14px; font-weight: 600 }
line { stroke: var(--line) } polyline { fill: none; stroke-width: 1.6; stroke-linejoin: round }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin-bottom: 1rem }
th, td { padding: .2rem .6rem; border-bottom: 1px solid var(--line); text-align: right;
         white-space: nowrap }
figure { display: inline-block; vertical-align: top; margin: 0 .7rem 1rem 0; width: min-content }
figure div { display: flex; gap: 3px; min-width: 230px } figcaption { font-size: 13px; overflow-wrap: anywhere }
.text { text-align: left; white-space: normal }
.matrix th, .matrix td { padding: .25rem .4rem; font-size: 13px; min-width: 1.6rem }
.matrix td { text-align: center } .matrix th { font-weight: 400 }
.matrix thead th { vertical-align: bottom; text-align: center }
.matrix thead span { writing-mode: vertical-rl; rotate: 180deg }
)";

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char letter : printable(text)) {
    const bool is_markup = std::string_view("&<>\"'").find(letter) != std::string_view::npos;
    safe += is_markup ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return safe;
}

std::string base64(std::string_view bytes) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string text;
  for (size_t at = 0; at < bytes.size(); at += 3) {
    uint32_t bits = 0;
    for (size_t i = at; i < at + 3; ++i)
      bits = bits << 8 | (i < bytes.size() ? static_cast<uint8_t>(bytes[i]) : 0);
    for (size_t i = 0; i < 4; ++i)
      text += at + i <= bytes.size() ? kDigits[bits >> (18 - 6 * i) & 63] : '=';
  }
  return text;
}

/// A chart's axis: a range and a tick step, in round numbers, that span the values.
struct Scale {
  void add(double value) {
    low = std::min(low, value);
    high = std::max(high, value);
  }
  void settle(bool in_whole_steps) {
    if (high - low <= 1e-9 * std::abs(high)) {
      const double margin = in_whole_steps || high == 0 ? 1 : std::abs(high) / 2;
      low -= margin;
      high += margin;
    }
    const double rough = std::max((high - low) / 5, in_whole_steps ? 1 : 1e-300);
    const double power = std::pow(10, std::floor(std::log10(rough)));
    step = power * (rough > 5 * power ? 10 : rough > 2 * power ? 5 : rough > power ? 2 : 1);
    low = step * std::floor(low / step);
    high = step * std::ceil(high / step);
  }
  double place(double value, double from, double to) const {
    return from + (to - from) * (value - low) / (high - low);
  }
  std::vector<double> ticks() const {
    std::vector<double> all;
    for (int i = 0; i < 12 && low + (i - 0.5) * step < high; ++i)
      all.push_back(std::round(low / step + i) * step + 0.0);
    return all;
  }

  double low = INFINITY, high = -INFINITY, step = 1;
};

std::string grid(const Chart& chart, const Scale& x, const Scale& y) {
  std::string svg = fmt::format(
      R"(<text class="title" x="{}" y="18">{}</text><text x="{}" y="272" text-anchor="middle">{}</text>)",
      kLeft, escaped(chart.title), (kLeft + kRight) / 2, escaped(chart.x_name));
  for (const double tick : y.ticks()) {
    svg += fmt::format(R"(<line x1="{0}" x2="{1}" y1="{2:.1f}" y2="{2:.1f}"/>)"
                       R"(<text x="{3}" y="{2:.1f}" dy="4" text-anchor="end">{4}</text>)",
                       kLeft, kRight, y.place(tick, kBottom, kTop), kLeft - 6,
                       fmt::format("{}{:.4g}", chart.in_powers_of_two ? "2^" : "", tick));
  }
  for (const double tick : x.ticks()) {
    svg += fmt::format(R"(<text x="{:.1f}" y="254" text-anchor="middle">{:.7g}</text>)",
                       x.place(tick, kLeft, kRight), tick);
  }
  return svg;
}

}  // namespace

std::string chart(const Chart& chart) {
  std::vector<Curve> curves = chart.curves;
  Scale x, y;
  for (Curve& curve : curves) {
    for (auto& point : curve.points)
      point.second = chart.in_powers_of_two ? std::log2(point.second) : point.second;
    std::erase_if(curve.points, [](const auto& point) { return !std::isfinite(point.second); });
    for (const auto& [along, value] : curve.points) {
      x.add(along);
      y.add(value);
    }
  }
  std::erase_if(curves, [](const Curve& curve) { return curve.points.empty(); });
  if (curves.empty()) return "";
  x.add(std::ceil(x.low) - 1);
  x.settle(true);
  y.settle(chart.in_powers_of_two);
  std::string svg = grid(chart, x, y), legend;
  for (size_t i = 0; i < curves.size(); ++i) {
    std::string path;
    for (const auto& [along, value] : curves[i].points) {
      const double left = x.place(along, kLeft, kRight), top = y.place(value, kBottom, kTop);
      path += fmt::format("{:.1f},{:.1f} ", left, top);
      if (curves[i].points.size() > 40) continue;
      svg += fmt::format(
          R"svg(<circle cx="{:.1f}" cy="{:.1f}" r="3" fill="var(--c{})"><title>{:.5g}</title></circle>)svg",
          left, top, i, value);
    }
    svg += fmt::format(R"svg(<polyline stroke="var(--c{})" points="{}"/>)svg", i, path);
    legend += fmt::format(R"svg(<tspan dx="12" style="fill: var(--c{})">{}</tspan>)svg", i,
                          escaped(curves[i].name));
  }
  return fmt::format(R"(<svg viewBox="0 0 490 284" role="img" aria-label="{}">{})"
                     R"(<text x="{}" y="18" text-anchor="end">{}</text></svg>)"
                     "\n",
                     escaped(chart.title), svg, kRight, legend);
}

std::string table(const std::vector<std::string>& header, const Rows& rows, size_t text_columns) {
  if (rows.empty()) return "";
  const auto line = [&](const char* tag, const std::vector<std::string>& cells) {
    std::string row = "<tr>";
    for (size_t i = 0; i < cells.size(); ++i) {
      row += fmt::format("<{0}{1}>{2}</{0}>", tag, i < text_columns ? R"( class="text")" : "",
                         escaped(cells[i]));
    }
    return row + "</tr>\n";
  };
  std::string text = "<div><table>" + (header.empty() ? "" : line("th", header));
  for (const auto& cells : rows) text += line("td", cells);
  return text + "</table></div>\n";
}

std::string figure(const std::vector<std::string>& jpegs, const std::vector<std::string>& lines) {
  std::string text = "<figure><div>";
  for (const std::string& jpeg : jpegs)
    text += fmt::format(R"(<img alt="{}" src="data:image/jpeg;base64,{}">)", escaped(lines[0]),
                        base64(jpeg));
  text += "</div><figcaption>";
  for (const std::string& line : lines) text += escaped(line) + "<br>";
  return text + "</figcaption></figure>";
}

std::string confusion_matrix(const Confusion& confusion, const std::vector<std::string>& names) {
  if (confusion.empty()) return "";
  std::map<int64_t, int64_t> totals, mistakes;
  for (const auto& [pair, count] : confusion) {
    totals[pair.first] += count;
    for (const int64_t each : {pair.first, pair.second})
      mistakes[each] += pair.first != pair.second ? count : 0;
  }
  std::vector<int64_t> shown;
  for (const auto& entry : mistakes) shown.push_back(entry.first);
  std::ranges::stable_sort(shown, std::greater<>(), [&](int64_t each) { return mistakes[each]; });
  shown.resize(std::min(shown.size(), kMostClasses));
  std::ranges::sort(shown);
  const auto name = [&](int64_t each) {
    return each < std::ssize(names) ? escaped(names[each]) : std::to_string(each);
  };
  const auto count = [&](int64_t actual, int64_t predicted) {
    const auto found = confusion.find({actual, predicted});
    return found == confusion.end() ? 0 : found->second;
  };
  std::string text = shown.size() == mistakes.size()
                         ? ""
                         : fmt::format("<p>The {} of {} classes with the most mistakes.</p>",
                                       shown.size(), mistakes.size());
  text += R"(<div><table class="matrix"><thead><tr><th></th>)";
  for (const int64_t each : shown) {
    text += fmt::format(
        fmt::runtime(name(each).size() > 3 ? "<th><span>{}</span></th>" : "<th>{}</th>"),
        name(each));
  }
  text += "<th>right</th></tr></thead>\n";
  for (const int64_t actual : shown) {
    const auto share = [&](int64_t predicted) {
      return static_cast<double>(count(actual, predicted)) /
             static_cast<double>(std::max<int64_t>(totals[actual], 1));
    };
    text += fmt::format("<tr><th>{}</th>", name(actual));
    for (const int64_t predicted : shown) {
      text += count(actual, predicted) == 0
                  ? "<td></td>"
                  : fmt::format(R"svg(<td style="background: rgb({} / {:.2f})">{}</td>)svg",
                                actual == predicted ? "60 130 230" : "230 110 30",
                                0.6 * std::sqrt(share(predicted)), count(actual, predicted));
    }
    text += totals[actual] == 0 ? "<th></th></tr>\n"
                                : fmt::format("<th>{:.0f}%</th></tr>\n", 100 * share(actual));
  }
  return text + "</table></div>\n";
}

std::string section(const std::string& title, const std::string& note,
                    const std::string& contents) {
  return contents.empty()
             ? ""
             : fmt::format("<h2>{}</h2>\n<p>{}</p>\n{}", escaped(title), escaped(note), contents);
}

std::string page(const std::string& title, const std::string& contents) {
  return fmt::format(R"(<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{0}</title><style>{1}</style></head>
<body><h1>{0}</h1>
{2}</body></html>
)",
                     escaped(title), kStyle, contents);
}

}  // namespace onnxgrad::html
