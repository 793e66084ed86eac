// Tokenizes chats, and finds the assistant's turns in them, which few templates mark.
#pragma once

#include "data/text/tokenizer_state.hpp"

namespace onnxgrad::data {

/// Token ids, and for each whether the model is to learn it.
struct MarkedTokens {
  std::vector<int64_t> ids;
  std::vector<bool> are_learned;
};

/// The special token with which the chat template ends an assistant's turn, if there is one.
std::optional<int64_t> end_of_turn(const Tokenizer::State& tokenizer);

/// Refuses what is not a list of objects that each have a role.
void check_messages(const Json& messages, const std::string& key);

/// Marks the assistant's turns from message `first` on, each through the first of `end_tokens`
/// that follows it. `tools` may be null. Turns that start past `max_length` tokens are not marked.
MarkedTokens tokenize_chat(const Tokenizer::State& tokenizer, const Json& messages,
                           const Json& tools, size_t first, const std::vector<int64_t>& end_tokens,
                           int64_t max_length);

/// How many ids the two have in common at their start.
size_t common_start(const std::vector<int64_t>& a, const std::vector<int64_t>& b);

}  // namespace onnxgrad::data
