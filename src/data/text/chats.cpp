// A turn is found by rendering the chat again with a placeholder as that turn's content: the two
// texts differ just there. Comparing with a shorter chat would not do, since templates may rewrite
// earlier turns, or move the system prompt to the last one.
#include "data/text/chats.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/shape.hpp"

namespace onnxgrad::data {
namespace {

/// A character for private use, which no template treats specially.
constexpr std::string_view kPlaceholder = "\uE000";

bool continues_letter(std::string_view text, size_t at) {
  return at < text.size() && (text[at] & 0xC0) == 0x80;
}

/// The bytes of `text`, in whole characters, that `other` has replaced by something else.
std::pair<size_t, size_t> replaced_span(std::string_view text, std::string_view other) {
  size_t start = std::ranges::mismatch(text, other).in1 - text.begin(), end = text.size();
  while (start > 0 && continues_letter(text, start)) --start;
  for (size_t at = other.size(); end > start && at > start && text[end - 1] == other[at - 1]; --at)
    --end;
  while (continues_letter(text, end)) ++end;
  return {start, end};
}

}  // namespace

size_t common_start(const std::vector<int64_t>& a, const std::vector<int64_t>& b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

std::optional<int64_t> end_of_turn(const Tokenizer::State& tokenizer) try {
  const std::string text =
      tokenizer.render(Json::array({{{"role", "user"}, {"content", "?"}},
                                    {{"role", "assistant"}, {"content", kPlaceholder}}}),
                       false);
  const size_t at = text.find(kPlaceholder);
  if (at == std::string::npos) return std::nullopt;
  for (const int64_t id : tokenizer.pipeline.tokenize(text.substr(at + kPlaceholder.size()))) {
    if (tokenizer.pipeline.is_special(id) && id != tokenizer.special_id("unk_token")) return id;
  }
  return std::nullopt;
} catch (const Error&) {
  return std::nullopt;  // If there is a fault, the first chat shows it.
}

void check_messages(const Json& messages, const std::string& key) {
  if (!messages.is_array() || messages.empty())
    fail("\"{}\" must be a list of messages, each with a \"role\" and a \"content\"", key);
  for (size_t i = 0; i < messages.size(); ++i) {
    const Json& content = member(messages[i], "content");
    if (!member(messages[i], "role").is_string()) fail("message {} has no \"role\"", i + 1);
    if (!content.is_string() && !content.is_array() && member(messages[i], "tool_calls").empty())
      fail("message {} has no text as its \"content\"", i + 1);
  }
}

MarkedTokens tokenize_chat(const Tokenizer::State& tokenizer, const Json& messages,
                           const Json& tools, size_t first, const std::vector<int64_t>& end_tokens,
                           int64_t max_length) {
  const auto render = [&](Json turns, bool add_generation_prompt) {
    return tokenizer.render({{"messages", std::move(turns)},
                             {"tools", tools},
                             {"add_generation_prompt", add_generation_prompt}});
  };
  const std::string text = render(messages, false);
  MarkedTokens marked{tokenizer.pipeline.tokenize(text), {}};
  std::vector<int64_t>& ids = marked.ids;
  marked.are_learned.resize(ids.size());
  const auto tokens_before = [&](size_t byte) {
    return common_start(ids, tokenizer.pipeline.tokenize(std::string_view(text).substr(0, byte)));
  };
  const auto is_end = [&](int64_t id) { return contains(end_tokens, id); };
  bool has_answer = false;
  for (size_t i = first; i < messages.size(); ++i) {
    if (messages[i].at("role") != "assistant") continue;
    has_answer = true;
    Json probe = messages;
    probe[i] = {{"role", "assistant"}, {"content", kPlaceholder}};
    if (const Json& calls = member(messages[i], "tool_calls"); !calls.empty())
      probe[i]["tool_calls"] = calls;
    const std::string other = render(std::move(probe), false);
    auto [start, end] = replaced_span(text, other);
    // The model must also make all that lies between the generation prompt and the content.
    const auto here = messages.begin() + static_cast<ptrdiff_t>(i);
    const std::string prompt = i > 0 ? render(Json(messages.begin(), here), true) : "";
    if (i > 0 && text.starts_with(prompt) && prompt.size() < start) start = prompt.size();
    if (other == text) end = start;  // The template shows only the turn's tool calls.
    const size_t from = tokens_before(start);
    if (from >= static_cast<size_t>(max_length)) break;
    size_t to = std::max(from, tokens_before(end));
    const auto closing = std::find_if(ids.begin() + static_cast<ptrdiff_t>(to), ids.end(), is_end);
    if (closing != ids.end()) {
      to = closing - ids.begin() + 1;
    } else if (i + 1 == messages.size() && !end_tokens.empty()) {
      ids.push_back(end_tokens[0]);  // The template has none, but the model must learn to stop.
      marked.are_learned.resize(to = ids.size());
    }
    for (size_t at = from; at < to; ++at) marked.are_learned[at] = true;
  }
  if (!has_answer) fail("no message has the role \"assistant\", so there is nothing to learn");
  return marked;
}

}  // namespace onnxgrad::data
