// Byte-pair encoding (Sennrich et al., 2016). A word starts as its characters, and the adjacent
// pair of lowest rank merges until none can. Symbols are a linked list and candidate pairs a heap,
// so a word of n characters takes n log n.
#include <bitset>

#include "data/tokenizer/stages.hpp"
#include "data/tokenizer/word_cache.hpp"

namespace onnxgrad::data::tokenizing {
namespace {

/// SentencePiece's mark for a space.
constexpr std::string_view kWordStart = "\u2581";

class Bpe {
 public:
  Bpe(Settings settings, const StringList& merges, const Vocabulary& vocabulary)
      : vocabulary_(vocabulary),
        merges_(merges.size() / 2),
        prefix_(settings["continuing_subword_prefix"].text("")),
        suffix_(settings["end_of_word_suffix"].text("")),
        fuses_unknown_(settings["fuse_unk"].flag(false)),
        has_byte_fallback_(settings["byte_fallback"].flag(false)),
        ignores_merges_(settings["ignore_merges"].flag(false)),
        can_cut_(prefix_.empty() && suffix_.empty() && vocabulary.find(kWordStart) != kNoId) {
    if (settings["dropout"].number(0) != 0) fail("BPE dropout is not supported");
    if (prefix_.size() + suffix_.size() > 64) fail("the prefix or suffix of subwords is too long");
    if (settings["unk_token"]) unknown_ = settings["unk_token"].text();
    if (unknown_) unknown_id_ = vocabulary.find(*unknown_);
    std::string joined;
    for (size_t rank = 0; rank < merges.size() / 2; ++rank) {
      const std::string_view left = merges[2 * rank], right = merges[2 * rank + 1];
      const auto id_of = [&](std::string_view token) {
        const int32_t id = vocabulary.find(token);
        if (id == kNoId) fail("merge {} needs \"{}\", which is not in the vocabulary", rank, token);
        return id;
      };
      const int32_t left_id = id_of(left), right_id = id_of(right);
      joined.assign(left).append(right.substr(std::min(prefix_.size(), right.size())));
      PairMap::Entry& entry = merges_.insert(left_id, right_id);
      entry.rank = static_cast<int32_t>(rank);
      entry.id = id_of(joined);
      if (right.starts_with(kWordStart) && !left.empty())
        joins_word_start_.set(static_cast<uint8_t>(left.back()));
    }
  }

  /// Llama 2 and Gemma hand over a whole text as one word. It is cut before each ▁ that no merge
  /// can join to the character on its left, which changes no id and lets the cache work.
  void operator()(std::string_view word, std::vector<int64_t>& ids) const {
    if (ignores_merges_) {
      if (const int32_t id = vocabulary_.find(word); id != kNoId) return ids.push_back(id);
    }
    size_t begin = 0;
    const auto encode_until = [&](size_t end) {
      const std::string_view part = word.substr(begin, end - begin);
      cache_.append(part, ids, [&] { encode(part, ids); });
      begin = end;
    };
    for (size_t at = 0; can_cut_ && (at = word.find(kWordStart, at + 1)) != std::string::npos;) {
      if (joins_word_start_[static_cast<uint8_t>(word[at - 1])]) continue;
      const size_t size = letter_before(word, at).size;
      if (vocabulary_.find(word.substr(at - size, size)) != kNoId) encode_until(at);
    }
    encode_until(word.size());
  }

 private:
  void encode(std::string_view word, std::vector<int64_t>& ids) const {
    const size_t start = ids.size();
    append_letters(word, ids);
    if (ids.size() - start > INT32_MAX) fail("a word has too many characters");
    if (ids.size() - start > 1) ids.resize(start + merge(std::span(ids).subspan(start)));
  }

  /// Without byte fallback or an unknown token, a character outside the vocabulary is dropped.
  void append_letters(std::string_view word, std::vector<int64_t>& ids) const {
    std::string affixed;
    bool is_unknown_pending = false;
    for_each_letter(word, [&](int32_t, std::string_view token) {
      if (!prefix_.empty() || !suffix_.empty()) {
        affixed.assign(token.begin() == word.begin() ? std::string_view() : prefix_).append(token);
        if (token.end() == word.end()) affixed += suffix_;
        token = affixed;
      }
      if (const int32_t id = vocabulary_.find(token); id != kNoId) {
        if (std::exchange(is_unknown_pending, false)) ids.push_back(unknown_id_);
        ids.push_back(id);
      } else if (!(has_byte_fallback_ && vocabulary_.append_bytes(token, ids)) && unknown_) {
        if (unknown_id_ == kNoId) fail_without_unknown(*unknown_);
        if (std::exchange(is_unknown_pending, true) && !fuses_unknown_) ids.push_back(unknown_id_);
      }
    });
    if (is_unknown_pending) ids.push_back(unknown_id_);
  }

  /// Merges in place, and returns how many ids are left.
  size_t merge(std::span<int64_t> ids) const {
    struct Symbol {
      int32_t previous, next;
      const PairMap::Entry* merge;  // With the next symbol.
    };
    const auto count = static_cast<int32_t>(ids.size());
    std::vector<Symbol> symbols(count);
    std::vector<uint64_t> heap;  // The rank in the high half, and the position in the low one.
    heap.reserve(2 * ids.size());
    const auto offer = [&](int32_t at) {
      Symbol& symbol = symbols[at];
      symbol.merge = symbol.next == count ? nullptr : merges_.find(ids[at], ids[symbol.next]);
      if (symbol.merge == nullptr) return;
      heap.push_back(static_cast<uint64_t>(symbol.merge->rank) << 32 | at);
      std::push_heap(heap.begin(), heap.end(), std::greater());
    };
    for (int32_t at = 0; at < count; ++at) {
      symbols[at] = {at - 1, at + 1, nullptr};
      offer(at);
    }
    while (!heap.empty()) {
      std::pop_heap(heap.begin(), heap.end(), std::greater());
      const auto rank = static_cast<int32_t>(heap.back() >> 32);
      const auto at = static_cast<int32_t>(heap.back());
      heap.pop_back();
      Symbol& symbol = symbols[at];
      if (symbol.merge == nullptr || symbol.merge->rank != rank) continue;  // The pair is gone.
      ids[at] = symbol.merge->id;
      symbols[symbol.next].merge = nullptr;
      symbol.next = symbols[symbol.next].next;
      if (symbol.next < count) symbols[symbol.next].previous = at;
      if (symbol.previous >= 0) offer(symbol.previous);
      offer(at);
    }
    size_t kept = 0;
    for (int32_t at = 0; at < count; at = symbols[at].next) ids[kept++] = ids[at];
    return kept;
  }

  const Vocabulary& vocabulary_;
  PairMap merges_;
  std::string prefix_, suffix_;
  bool fuses_unknown_, has_byte_fallback_, ignores_merges_, can_cut_;
  std::optional<std::string> unknown_;
  int32_t unknown_id_ = kNoId;
  std::bitset<256> joins_word_start_;  // The last bytes of tokens that merge with a following ▁.
  WordCache cache_;
};

}  // namespace

WordModel make_bpe(Settings settings, const StringList& merges, const Vocabulary& vocabulary) {
  return Bpe(settings, merges, vocabulary);
}

}  // namespace onnxgrad::data::tokenizing
