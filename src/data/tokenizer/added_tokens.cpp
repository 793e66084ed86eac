// Numbering the added tokens, and finding them in a text.
#include "data/tokenizer/added_tokens.hpp"

namespace onnxgrad::data::tokenizing {

AddedTokens::AddedTokens(Settings settings, const Vocabulary& vocabulary,
                         std::span<const Normalizer> normalizers, Budget& budget) {
  if (!settings) return;
  for (const Settings each : settings.list()) {
    const std::string content = each["content"].text();
    if (content.empty()) continue;
    // As in `tokenizers`, the file's "id" is not read: a new token takes the next free one.
    int32_t id = find(content);
    if (id == kNoId) id = vocabulary.find(content);
    if (id == kNoId) id = static_cast<int32_t>(std::max(vocabulary.size(), id_limit()));
    ids_[content] = id;
    Token token{.text = content,
                .is_special = each["special"].flag() || is_special(id),
                .is_normalized = each["normalized"].flag(),
                .is_single_word = each["single_word"].flag(),
                .strips_left = each["lstrip"].flag(),
                .strips_right = each["rstrip"].flag()};
    if (token.is_normalized) token.text = normalize(normalizers, {content}, budget).text;
    if (token.text.empty()) fail("the normalizer leaves nothing of \"{}\"", content);
    tokens_[id] = std::move(token);
  }
  for (const auto& [id, token] : tokens_) {
    Matcher& matcher = matchers_[token.is_normalized];
    matcher.trie.add(token.text, static_cast<int32_t>(id));
    matcher.first_bytes.set(static_cast<uint8_t>(token.text[0]));
  }
}

void AddedTokens::split(Piece piece, bool is_normalized, std::vector<int64_t>& ids,
                        const std::function<void(Piece)>& rest) const {
  const Matcher& matcher = matchers_[is_normalized];
  const std::string_view text = piece.text;
  size_t done = 0, spaces_end = 0;
  for (size_t at = matcher.first_bytes.any() ? 0 : text.size(); at < text.size();) {
    size_t begin = at++;
    if (!matcher.first_bytes[static_cast<uint8_t>(text[begin])]) continue;
    int32_t id = kNoId;
    matcher.trie.match(text, begin, [&](size_t end, int32_t longer) {
      at = end;
      id = longer;
    });
    if (id == kNoId) continue;
    const Token& token = tokens_.at(id);
    if (token.is_single_word && ((begin > 0 && has(letter_before(text, begin).code, kWord)) ||
                                 (at < text.size() && has(letter_at(text, at).code, kWord))))
      continue;
    if (token.strips_left) begin = skip_spaces_back(text, begin, done);
    // The search goes on inside stripped spaces, so their end is kept for the next match.
    if (token.strips_right) spaces_end = skip_spaces(text, std::max(at, spaces_end));
    if (begin > done) rest(piece.part(done, begin));
    done = token.strips_right ? spaces_end : at;
    if (begin < done) ids.push_back(id);
  }
  if (done < text.size()) rest(piece.part(done, text.size()));
}

int32_t AddedTokens::find(std::string_view content) const {
  const auto found = ids_.find(content);
  return found == ids_.end() ? kNoId : found->second;
}

std::optional<std::string_view> AddedTokens::token_of(int64_t id) const {
  const auto found = tokens_.find(id);
  if (found == tokens_.end()) return std::nullopt;
  return found->second.text;
}

bool AddedTokens::is_special(int64_t id) const {
  const auto found = tokens_.find(id);
  return found != tokens_.end() && found->second.is_special;
}

}  // namespace onnxgrad::data::tokenizing
