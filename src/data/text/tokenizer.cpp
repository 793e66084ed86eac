// Reads a tokenizer's files as transformers lays them out.
#include "core/fail.hpp"
#include "core/platform/files.hpp"
#include "core/text.hpp"
#include "data/tables/csv.hpp"
#include "data/text/tokenizer_state.hpp"

namespace onnxgrad {
namespace {

using data::Json;
using data::member;

std::string text_of_file(const std::filesystem::path& path) {
  std::string storage;
  return std::string(data::decoded_text(InputFile(path).read_all(), storage));
}

/// From its own file, or else from the settings, where it may be one of several with names.
std::string template_source(const std::filesystem::path& folder, const Json& settings) {
  const std::filesystem::path file = folder / "chat_template.jinja";
  if (std::error_code ignored; exists(file, ignored)) return text_of_file(file);
  Json given = member(settings, "chat_template");
  if (given.is_null())
    given = member(data::read_settings(folder / "chat_template.json"), "chat_template");
  for (const Json& each : given.is_array() ? Json(given) : Json::array()) {
    if (member(each, "name") == "default") given = member(each, "template");
  }
  return given.is_string() ? given.get<std::string>() : "";
}

/// As transformers does it. Tables of chats give each message every key, with null where it has
/// none.
void normalize_messages(Json& messages) {
  for (Json& message : messages) {
    if (!message.is_object()) continue;
    for (auto entry = message.begin(); entry != message.end();)
      entry = entry->is_null() ? message.erase(entry) : std::next(entry);
    for (const char* key : {"reasoning_content", "thinking", "reasoning"}) {
      if (!message.contains(key)) continue;
      const Json reasoning = message.at(key);
      message["reasoning_content"] = reasoning;
      message.emplace("thinking", Json(reasoning));
      break;
    }
  }
}

}  // namespace

Json data::json_of(const std::vector<Message>& messages) {
  Json list = Json::array();
  for (const auto& [role, content] : messages) {
    if (!is_utf8(role) || !is_utf8(content)) fail("a message is not UTF-8");
    list.push_back({{"role", role}, {"content", content}});
  }
  return list;
}

Tokenizer::State::State(const std::filesystem::path& file)
    : pipeline(within(file.string(), [&] { return data::TokenizerPipeline(text_of_file(file)); })) {
  const std::filesystem::path folder = file.parent_path();
  const Json settings = data::read_settings(folder / "tokenizer_config.json"),
             map = data::read_settings(folder / "special_tokens_map.json");
  for (const Json* source : {&map, &settings}) {
    for (const auto& entry : source->items()) {
      const Json& text =
          entry.value().is_object() ? member(entry.value(), "content") : entry.value();
      if (entry.key().ends_with("_token") && text.is_string()) special_tokens[entry.key()] = text;
    }
  }
  max_length = data::count_in(member(settings, "model_max_length"));
  try {
    const std::string source = template_source(folder, settings);
    if (!source.empty()) chat_template.emplace(source);
  } catch (const Error& error) {
    template_fault = error.what();
  }
}

std::string Tokenizer::State::render(Json variables) const {
  if (!has_chat_template()) fail("the tokenizer has no chat template");
  if (!variables.is_object()) fail("the variables of a chat template must be a JSON object");
  for (const auto& token : special_tokens.items())
    variables.emplace(token.key(), Json(token.value()));
  for (const char* key : {"tools", "documents"}) variables.emplace(key, Json());
  if (variables.contains("messages")) normalize_messages(variables["messages"]);
  return within("the chat template", [&] {
    if (!chat_template) fail("{}", template_fault);
    return chat_template->render(variables);
  });
}

std::string Tokenizer::State::render(const Json& messages, bool add_generation_prompt) const {
  return render({{"messages", messages}, {"add_generation_prompt", add_generation_prompt}});
}

std::optional<int64_t> Tokenizer::State::special_id(const std::string& role) const {
  const Json& text = member(special_tokens, role);
  return text.is_string() ? pipeline.id_of(text.get<std::string>()) : std::nullopt;
}

Tokenizer::Tokenizer(const std::filesystem::path& path) {
  std::error_code ignored;
  state_ = std::make_shared<State>(is_directory(path, ignored) ? path / "tokenizer.json" : path);
}

std::vector<int64_t> Tokenizer::encode(std::string_view text, std::optional<std::string_view> pair,
                                       bool add_special_tokens) const {
  const data::TokenizerPipeline& pipeline = state_->pipeline;
  std::vector<int64_t> first = pipeline.tokenize(text);
  std::optional<std::vector<int64_t>> second;
  if (pair) second = pipeline.tokenize(*pair);
  if (add_special_tokens)
    return pipeline.with_special_tokens(std::move(first), std::move(second)).ids;
  if (second) first.insert(first.end(), second->begin(), second->end());
  return first;
}

std::string Tokenizer::decode(const std::vector<int64_t>& ids, bool skip_special_tokens) const {
  return state_->pipeline.decode(ids, skip_special_tokens);
}

std::string Tokenizer::chat(const std::vector<Message>& messages,
                            bool add_generation_prompt) const {
  return state_->render(data::json_of(messages), add_generation_prompt);
}

std::string Tokenizer::chat_from_json(std::string_view variables) const {
  return state_->render(data::parse_json(variables));
}

int64_t Tokenizer::size() const { return state_->pipeline.size(); }

}  // namespace onnxgrad
