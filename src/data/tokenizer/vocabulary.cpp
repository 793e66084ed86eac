// Building and searching the tables of tokens.
#include "data/tokenizer/vocabulary.hpp"

#include <bit>
#include <utility>

#include "core/fail.hpp"

namespace onnxgrad::data::tokenizing {

Vocabulary::Vocabulary(StringList tokens, std::vector<int32_t> ids)
    : tokens_(std::move(tokens)), ids_(std::move(ids)), slots_(std::bit_ceil(2 * ids_.size() + 1)) {
  if (!ids_.empty()) entry_of_id_.assign(*std::max_element(ids_.begin(), ids_.end()) + 1, kNoId);
  for (int32_t entry = 0; entry < size(); ++entry) {
    const uint32_t hash = std::hash<std::string_view>()(tokens_[entry]);
    slots_[slot_of(tokens_[entry], hash)] = {hash, entry};
    entry_of_id_[ids_[entry]] = entry;
  }
  for (int byte = 0; byte < 256; ++byte) byte_ids_[byte] = find(fmt::format("<0x{:02X}>", byte));
}

size_t Vocabulary::slot_of(std::string_view token, uint32_t hash) const {
  for (size_t index = hash;; ++index) {
    index &= slots_.size() - 1;
    const Slot slot = slots_[index];
    if (slot.entry == kNoId || (slot.hash == hash && tokens_[slot.entry] == token)) return index;
  }
}

int32_t Vocabulary::find(std::string_view token) const {
  const int32_t entry = slots_[slot_of(token, std::hash<std::string_view>()(token))].entry;
  return entry == kNoId ? kNoId : ids_[entry];
}

std::optional<std::string_view> Vocabulary::token_of(int64_t id) const {
  if (id < 0 || id >= id_limit() || entry_of_id_[id] == kNoId) return std::nullopt;
  return tokens_[entry_of_id_[id]];
}

bool Vocabulary::append_bytes(std::string_view text, std::vector<int64_t>& ids) const {
  const auto is_missing = [&](uint8_t byte) { return byte_ids_[byte] == kNoId; };
  if (std::any_of(text.begin(), text.end(), is_missing)) return false;
  for (const uint8_t byte : text) ids.push_back(byte_ids_[byte]);
  return true;
}

PairMap::PairMap(size_t expected) : slots_(std::bit_ceil(expected * 3 / 2 + 16)) {}

PairMap::Entry& PairMap::insert(int32_t left, int32_t right) {
  if (3 * int64_t{size_} > 2 * std::ssize(slots_)) {
    for (const Entry& old : std::exchange(slots_, std::vector<Entry>(2 * slots_.size()))) {
      if (old.left >= 0) slots_[slot_of(old.left, old.right)] = old;
    }
  }
  Entry& entry = slots_[slot_of(left, right)];
  if (entry.left < 0) entry = {left, right, ++size_, kNoId};
  return entry;
}

Trie::Trie(const Vocabulary& vocabulary) : edges_(2 * vocabulary.size()) {
  vocabulary.for_each([&](std::string_view token, int32_t id) { add(token, id); });
}

void Trie::add(std::string_view token, int32_t id) {
  // Matching takes the length of the text times that of the longest token.
  constexpr size_t kMaxBytes = 1024;
  if (token.size() > kMaxBytes)
    fail("a token has {} bytes, and at most {} are supported", token.size(), kMaxBytes);
  PairMap::Entry* edge = nullptr;
  for_each_letter(token, [&](int32_t code, std::string_view) {
    edge = &edges_.insert(edge == nullptr ? 0 : edge->rank, code);
  });
  if (edge != nullptr) edge->id = id;
}

int32_t Trie::node_of(std::string_view prefix) const {
  int32_t node = 0;
  for_each_letter(prefix, [&](int32_t code, std::string_view) {
    const PairMap::Entry* edge = edges_.find(node, code);
    node = edge == nullptr ? INT32_MAX : edge->rank;
  });
  return node;
}

}  // namespace onnxgrad::data::tokenizing
