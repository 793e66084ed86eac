// Paced software prefetching. A kernel lists the memory that it will need next with `add`, and says
// with `spread_over` how much work comes before then. Its inner loop reports progress with
// `advance` or `take`, so that cache lines are requested a few at a time, while the core computes.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <utility>

namespace onnxgrad::cpu {

class Prefetcher {
 public:
  enum Use : uint8_t { Read, Write };
  /// Where a cache line is prefetched to: L2 (ToL2), L1 (ToL1), or L1 with exclusive ownership
  /// (ToL1Exclusive).
  enum Hint : uint8_t { ToL2, ToL1, ToL1Exclusive };
  /// The best hint on this CPU, indexed by Use.
  static const std::array<Hint, 2> kHints;

  /// Queues `rows` runs of `bytes`, which start `pitch` bytes apart. Nothing is dereferenced, so
  /// any address is safe. Regions beyond the eighth are ignored.
  void add(const void* data, int64_t bytes, int64_t rows = 1, int64_t pitch = 0, Use use = Read) {
    if (count_ == regions_.size() || bytes <= 0 || rows <= 0) return;
    if (pitch == bytes) bytes *= std::exchange(rows, 1);
    const auto start = reinterpret_cast<uintptr_t>(data);
    const int64_t lines = (static_cast<int64_t>(start % kLine) + bytes + kLine - 1) / kLine;
    regions_[count_++] = {start, lines, rows, pitch, kHints[use]};
    lines_ += lines * rows;
  }

  int64_t lines() const { return lines_; }
  /// Sets the pace so that all queued lines are prefetched over this many units of work.
  void spread_over(int64_t units) {
    const auto share =
        static_cast<float>(lines_ * kWhole) / static_cast<float>(std::max<int64_t>(units, 1));
    pace_ = static_cast<int64_t>(share) + 1;
  }

  [[gnu::always_inline]] static void fetch(uintptr_t address, Hint hint) {
    const auto* line = reinterpret_cast<const char*>(address);  // NOLINT(performance-no-int-to-ptr)
    if (hint == ToL2) {
      __builtin_prefetch(line, 0, 2);
    } else if (hint == ToL1) {
      __builtin_prefetch(line);
    } else {
#if defined(__x86_64__)
      // Inline assembly, since the compiler would not emit it, though CPUs that lack it ignore it.
      asm volatile("prefetchw (%0)" : : "r"(line));
#else
      __builtin_prefetch(line, 1);
#endif
    }
    // Without this, GCC sees no side effect in a loop of prefetches, and deletes it.
    asm volatile("");
  }
  /// Prefetches an address from the list that `take` writes. Its two lowest bits hold the hint.
  [[gnu::always_inline]] static void fetch(uintptr_t line) { fetch(line, hint_of(line)); }
  /// Reports `units` of work as done, and prefetches the lines that have become due.
  [[gnu::always_inline]] void advance(int64_t units) {
    each_due(units, std::numeric_limits<int64_t>::max(), [](uintptr_t start, int64_t count) {
      for (int64_t i = 0; i < count; ++i) fetch(start + i * kLine, hint_of(start));
    });
  }
  /// Like `advance`, but writes the addresses to `lines` for the caller to prefetch, and returns
  /// how many. Those beyond `most` stay due. `lines` needs room for `most + kSlack` entries.
  [[gnu::always_inline]] int64_t take(int64_t units, uintptr_t* lines, int64_t most) {
    uintptr_t* end = lines;
    each_due(units, most, [&](uintptr_t start, int64_t count) {
      // Writes kSlack addresses at a time, since the exit of a loop over single ones is hard to
      // predict.
      for (uintptr_t* at = std::exchange(end, end + count); at < end; at += kSlack) {
        for (int64_t i = 0; i < kSlack; ++i) at[i] = start + i * kLine;
        start += kSlack * kLine;
      }
    });
    return end - lines;
  }

  static constexpr int64_t kSlack = 8;

 private:
  static constexpr int64_t kLine = 64, kFraction = 16, kWhole = 1 << kFraction;
  struct Region {
    uintptr_t start;
    int64_t lines, rows, pitch;
    Hint hint;

    uintptr_t line(int64_t index) const { return ((start + index * kLine) & -kLine) | hint; }
  };

  static Hint hint_of(uintptr_t line) { return static_cast<Hint>(line & 3); }

  template <class Visit>
  [[gnu::always_inline]] void each_due(int64_t units, int64_t most, const Visit& visit) {
    due_ += units * pace_;
    int64_t lines = std::min(due_ >> kFraction, most);
    due_ -= lines << kFraction;
    while (lines > 0 && next_ < count_) {
      Region region = regions_[next_];  // A copy, so that stores to `lines` cannot alias it.
      int64_t line = line_;
      for (; region.rows > 0 && line + lines >= region.lines; --region.rows) {
        visit(region.line(line), region.lines - line);
        lines -= region.lines - std::exchange(line, 0);
        region.start += region.pitch;
      }
      if (region.rows > 0) {
        visit(region.line(line), lines);
        line += std::exchange(lines, 0);
      }
      line_ = line;
      regions_[next_].start = region.start;
      regions_[next_].rows = region.rows;
      if (region.rows == 0) ++next_;
    }
  }

  std::array<Region, 8> regions_;
  size_t count_ = 0, next_ = 0;  // Regions queued, and the one in progress.
  // All queued lines, the next line in the current row, lines per unit of work, and lines due. The
  // last two are fixed-point numbers with kFraction fractional bits.
  int64_t lines_ = 0, line_ = 0, pace_ = 0, due_ = 0;
};

}  // namespace onnxgrad::cpu
