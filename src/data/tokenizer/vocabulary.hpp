// The containers for a tokenizer's tables. They are flat, with no allocation for each entry, so
// that a quarter of a million tokens load quickly.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/tokenizer/unicode.hpp"

namespace onnxgrad::data::tokenizing {

constexpr int32_t kNoId = -1;
constexpr int64_t kMaxId = (1 << 23) - 1;

/// Strings, end to end in one buffer.
class StringList {
 public:
  void add(std::string_view text) {
    bytes_ += text;
    starts_.push_back(bytes_.size());
  }
  size_t size() const { return starts_.size() - 1; }
  std::string_view operator[](size_t index) const {
    return {bytes_.data() + starts_[index], starts_[index + 1] - starts_[index]};
  }
  const std::string& joined() const { return bytes_; }

 private:
  std::string bytes_;
  std::vector<size_t> starts_{0};
};

/// A model's tokens and their ids, both ways. Of two equal tokens, the later is found.
class Vocabulary {
 public:
  Vocabulary() = default;
  Vocabulary(StringList tokens, std::vector<int32_t> ids);

  /// The id, or kNoId.
  int32_t find(std::string_view token) const;
  std::optional<std::string_view> token_of(int64_t id) const;
  /// The number of entries. It is less than `id_limit` if the ids have gaps.
  int64_t size() const { return std::ssize(ids_); }
  int64_t id_limit() const { return std::ssize(entry_of_id_); }
  /// Byte fallback: appends a token such as <0xE2> for each byte, unless one of them is missing.
  bool append_bytes(std::string_view text, std::vector<int64_t>& ids) const;

  template <class Visit>
  void for_each(const Visit& visit) const {
    for (size_t entry = 0; entry < ids_.size(); ++entry) visit(tokens_[entry], ids_[entry]);
  }

 private:
  struct Slot {
    uint32_t hash = 0;
    int32_t entry = kNoId;
  };
  size_t slot_of(std::string_view token, uint32_t hash) const;

  StringList tokens_;
  std::vector<int32_t> ids_, entry_of_id_;
  std::vector<Slot> slots_{1};
  std::array<int32_t, 256> byte_ids_{};
};

/// A hash table with linear probing, from a pair of numbers that are not negative to a rank and an
/// id.
class PairMap {
 public:
  struct Entry {
    int32_t left = -1, right = -1, rank = 0, id = kNoId;
  };

  explicit PairMap(size_t expected = 0);
  const Entry* find(int32_t left, int32_t right) const {
    const Entry& entry = slots_[slot_of(left, right)];
    return entry.left < 0 ? nullptr : &entry;
  }
  /// Finds or adds the entry. A new one has the next rank, counting from 1.
  Entry& insert(int32_t left, int32_t right);

 private:
  size_t slot_of(int32_t left, int32_t right) const {
    const uint64_t mixed = (left * 0x9E3779B97F4A7C15U + right) * 0xD6E8FEB86659FD93U;
    for (size_t slot = mixed >> 32;; ++slot) {
      slot &= slots_.size() - 1;
      const Entry& entry = slots_[slot];
      if (entry.left < 0 || (entry.left == left && entry.right == right)) return slot;
    }
  }

  std::vector<Entry> slots_;
  int32_t size_ = 0;
};

/// A trie over code points, which finds the tokens that a text starts with.
class Trie {
 public:
  Trie() = default;
  explicit Trie(const Vocabulary& vocabulary);
  void add(std::string_view token, int32_t id);

  /// Calls `visit(end, id)` for each token at `begin`, from the shortest to the longest. With the
  /// `node` of a prefix, these are the tokens that start with the prefix and go on like the text.
  template <class Visit>
  void match(std::string_view text, size_t begin, const Visit& visit, int32_t node = 0) const {
    while (begin < text.size()) {
      const Letter letter = letter_at(text, begin);
      const PairMap::Entry* edge = edges_.find(node, letter.code);
      if (edge == nullptr) return;
      node = edge->rank;
      begin += letter.size;
      if (edge->id != kNoId) visit(begin, edge->id);
    }
  }
  /// If no token starts with `prefix`, this is a node without edges.
  int32_t node_of(std::string_view prefix) const;

 private:
  PairMap edges_;  // From a node and a code point. An edge's rank numbers the node it leads to.
};

}  // namespace onnxgrad::data::tokenizing
