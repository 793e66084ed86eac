// Remembers the ids of recent short words, since most words of a text have been seen before.
// Each thread has one direct-mapped table of 2 MiB for all models, so no lock is needed.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>
#include <vector>

#include "core/platform/threads.hpp"

namespace onnxgrad::data::tokenizing {

class WordCache {
 public:
  /// Appends the ids of `word`. On a miss, `encode()` must do that.
  template <class Encode>
  void append(std::string_view word, std::vector<int64_t>& ids, const Encode& encode) const {
    if (word.size() > kMaxBytes) return encode();
    Entry& entry = entry_for(word);
    if (entry.owner == owner_ && std::string_view(entry.word.data(), entry.size) == word) {
      for (int i = 0; i < entry.count; ++i) ids.push_back(entry.ids[i]);
      return;
    }
    const size_t start = ids.size();
    encode();
    if (ids.size() - start > kMaxIds) return;
    entry.owner = owner_;
    entry.size = word.copy(entry.word.data(), kMaxBytes);
    entry.count = ids.size() - start;
    std::copy_n(ids.data() + start, entry.count, entry.ids.begin());
  }

 private:
  static constexpr size_t kMaxBytes = 54, kMaxIds = 16, kEntries = 1 << 14;
  struct Entry {
    uint64_t owner;
    uint8_t size, count;
    std::array<char, kMaxBytes> word;
    std::array<int32_t, kMaxIds> ids;
  };

  static Entry& entry_for(std::string_view word) {
    std::vector<Entry>& entries = per_thread([] { return std::vector<Entry>(kEntries); });
    return entries[std::hash<std::string_view>()(word) % kEntries];
  }

  static inline std::atomic<uint64_t> owners_{0};
  uint64_t owner_ = ++owners_;
};

}  // namespace onnxgrad::data::tokenizing
