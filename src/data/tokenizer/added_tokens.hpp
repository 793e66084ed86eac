// Added tokens, such as <|im_start|> or [MASK], which are taken out of a text before the model
// sees it. Some are matched in the raw text, and the others after normalization.
#pragma once

#include <bitset>
#include <map>

#include "data/tokenizer/stages.hpp"

namespace onnxgrad::data::tokenizing {

class AddedTokens {
 public:
  AddedTokens() = default;
  AddedTokens(Settings settings, const Vocabulary& vocabulary,
              std::span<const Normalizer> normalizers, Budget& budget);

  /// Appends the ids of the leftmost longest matches, and hands the text around them to `rest`.
  void split(Piece piece, bool is_normalized, std::vector<int64_t>& ids,
             const std::function<void(Piece)>& rest) const;

  /// The id, or kNoId.
  int32_t find(std::string_view content) const;
  std::optional<std::string_view> token_of(int64_t id) const;
  bool is_special(int64_t id) const;
  bool is_special(std::string_view content) const { return is_special(find(content)); }
  int64_t id_limit() const { return tokens_.empty() ? 0 : tokens_.rbegin()->first + 1; }

 private:
  struct Token {
    std::string text;  // As it is matched.
    bool is_special = false, is_normalized = false, is_single_word = false;
    bool strips_left = false, strips_right = false;
  };
  struct Matcher {
    Trie trie;
    std::bitset<256> first_bytes;
  };

  std::map<int64_t, Token> tokens_;
  std::map<std::string, int32_t, std::less<>> ids_;
  std::array<Matcher, 2> matchers_;  // For raw and for normalized text.
};

}  // namespace onnxgrad::data::tokenizing
