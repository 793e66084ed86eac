// Drawing progress.
#include "train/progress.hpp"

#include <fmt/format.h>
#include <unistd.h>

namespace onnxgrad {
namespace {

std::string describe(const Metrics& metrics) {
  std::string text;
  for (const auto& [name, value] : metrics) {
    const bool is_exact = name == "loss_scale" || name == "skipped_steps";
    text += is_exact ? fmt::format("  {} {:.8g}", name, value)
                     : fmt::format("  {} {:.4f}", name, value);
  }
  return text;
}

}  // namespace

Progress::Progress(bool shown, std::string title, std::optional<int64_t> batches)
    : shown_(shown),
      on_terminal_(isatty(STDERR_FILENO) == 1),
      title_(std::move(title)),
      batches_(batches) {}

Progress::~Progress() {
  if (line_open_) std::fputc('\n', stderr);
}

double Progress::seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
}

void Progress::print(const std::string& text, bool lasting) {
  if (!shown_) return;
  line_open_ = on_terminal_ && !lasting;
  std::fprintf(stderr, "%s%s  %s%s", on_terminal_ ? "\r\x1b[K" : "", title_.c_str(), text.c_str(),
               line_open_ ? "" : "\n");
}

void Progress::update(int64_t done, const Metrics& metrics) {
  constexpr int64_t kWidth = 24;
  const double now = seconds();
  if (now - last_shown_ < (on_terminal_ ? 0.1 : 30)) return;
  last_shown_ = now;
  if (!batches_) return print(fmt::format("batch {}{}", done, describe(metrics)), false);
  const double left = now * static_cast<double>(*batches_ - done) / static_cast<double>(done);
  print(fmt::format("[{:<{}}] {}/{}{}  {:.0f} s left", std::string(kWidth * done / *batches_, '='),
                    kWidth, done, *batches_, describe(metrics), left),
        false);
}

void Progress::finish(const Metrics& metrics) {
  print(fmt::format("{}  {:.1f} s", describe(metrics).substr(2), seconds()), true);
}

}  // namespace onnxgrad
