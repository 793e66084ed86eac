// Formats the progress line, and redraws it at most every 0.1 s on a terminal, or else every 30 s.
#include "train/report/progress.hpp"

#include <fmt/format.h>

#include <cmath>

#include "core/platform/process.hpp"

namespace onnxgrad {
namespace {

std::string describe(const Metrics& metrics) {
  std::string text;
  for (const auto& [name, value] : metrics) {
    const bool is_exact = name == "loss_scale" || name.ends_with("_steps");
    text += is_exact ? fmt::format("  {} {:.8g}", name, value)
                     : fmt::format("  {} {:.4f}", name, value);
  }
  return text;
}

std::string duration(double seconds) {
  const auto whole = std::llround(seconds);
  return whole < 100    ? fmt::format("{} s", whole)
         : whole < 6000 ? fmt::format("{} min", (whole + 30) / 60)
                        : fmt::format("{:.1f} h", seconds / 3600);
}

}  // namespace

Progress::Progress(bool shown, std::string title, std::optional<int64_t> batches, const char* unit)
    : shown_(shown),
      on_terminal_(is_stderr_a_terminal()),
      title_(std::move(title)),
      batches_(batches),
      unit_(unit) {}

Progress::~Progress() {
  if (line_open_) std::fputc('\n', stderr);
}

double Progress::seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
}

std::string Progress::speed() const {
  const double rate = static_cast<double>(samples_seen_) / std::max(last_batch_, 1e-9);
  return fmt::format("{:.{}f} {}/s", rate, rate < 100 ? 1 : 0, unit_);
}

void Progress::print(const std::string& text, bool lasting) {
  if (!shown_) return;
  line_open_ = on_terminal_ && !lasting;
  std::string line = title_ + "  " + text;
  // A line that wraps could not be drawn over.
  if (line_open_) line.resize(std::min(line.size(), terminal_columns() - 1));
  print_to_stderr((on_terminal_ ? "\r\x1b[K" : "") + line + (line_open_ ? "" : "\n"));
}

void Progress::update(int64_t done, int64_t samples, const Metrics& metrics) {
  const double now = last_batch_ = seconds();
  ++batches_seen_;
  samples_seen_ += samples;
  if (now - last_shown_ < (on_terminal_ ? 0.1 : 30)) return;
  last_shown_ = now;
  if (!batches_)
    return print(fmt::format("batch {}  {}{}", done, speed(), describe(metrics)), false);
  const double left =
      now * static_cast<double>(*batches_ - done) / static_cast<double>(batches_seen_);
  const std::string text = fmt::format("{}/{}  {} left  {}{}", done, *batches_, duration(left),
                                       speed(), describe(metrics));
  if (!on_terminal_) return print("batch " + text, false);
  const int64_t width = terminal_columns() < 100 ? 10 : 24;
  print(fmt::format("[{:<{}}] {}", std::string(width * done / *batches_, '='), width, text), false);
}

void Progress::finish(const Metrics& metrics) {
  print(fmt::format("{}  {:.1f} s  {}", describe(metrics).substr(2), seconds(), speed()), true);
}

}  // namespace onnxgrad
