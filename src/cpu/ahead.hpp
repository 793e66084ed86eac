// Memory that will be needed soon, fetched bit by bit while other work keeps the core busy.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

namespace onnxgrad::cpu {

class Ahead {
 public:
  /// `rows` runs of `bytes`, which start `pitch` bytes apart. Nothing is read, so any address is
  /// safe.
  void add(const void* data, int64_t bytes, int64_t rows = 1, int64_t pitch = 0) {
    if (count_ == regions_.size() || bytes <= 0 || rows <= 0) return;
    if (pitch == bytes) bytes *= std::exchange(rows, 1);
    const auto start = reinterpret_cast<uintptr_t>(data);
    const int64_t lines = (static_cast<int64_t>(start % kLine) + bytes + kLine - 1) / kLine;
    regions_[count_++] = {start, lines, rows, pitch};
    lines_ += lines * rows;
  }

  /// All of it is to be fetched over this many units of work.
  void spread_over(int64_t units) { pace_ = lines_ * kWhole / std::max<int64_t>(units, 1) + 1; }

  static void fetch(const void* line) { __builtin_prefetch(line, 0, 2); }
  [[gnu::always_inline]] void advance(int64_t units) {
    advance(units, [](const void* line) { fetch(line); });
  }
  /// Hands each line that has become due to `visit`, in place of fetching it.
  template <class Visit>
  [[gnu::always_inline]] void advance(int64_t units, const Visit& visit) {
    due_ += units * pace_;
    for (int64_t lines = due_ >> kFraction; lines > 0 && next_ < count_;) {
      Region& region = regions_[next_];
      const int64_t end = std::min(line_ + lines, region.lines);
      lines -= end - line_;
      for (int64_t line = line_; line < end; ++line) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        visit(reinterpret_cast<const void*>(region.start + line * kLine));
      }
      line_ = end < region.lines ? end : 0;
      if (line_ > 0) break;
      region.start += region.pitch;
      if (--region.rows == 0) ++next_;
    }
    due_ &= kWhole - 1;
  }

 private:
  static constexpr int64_t kLine = 64, kFraction = 16, kWhole = 1 << kFraction;
  struct Region {
    uintptr_t start;
    int64_t lines, rows, pitch;
  };

  std::array<Region, 8> regions_;
  size_t count_ = 0, next_ = 0;
  int64_t lines_ = 0, line_ = 0, pace_ = 0, due_ = 0;
};

}  // namespace onnxgrad::cpu
