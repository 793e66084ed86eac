// What a Tokenizer holds: the pipeline of tokenizer.json, and what tokenizer_config.json adds.
#pragma once

#include "data/jinja/template.hpp"
#include "data/text/json.hpp"
#include "data/tokenizer/pipeline.hpp"
#include "onnxgrad/tokenizer.hpp"

namespace onnxgrad {

namespace data {
Json json_of(const std::vector<Message>& messages);
}

struct Tokenizer::State {
  explicit State(const std::filesystem::path& file);

  bool has_chat_template() const { return chat_template || !template_fault.empty(); }
  /// Adds the special tokens to `variables`, as transformers does.
  std::string render(data::Json variables) const;
  std::string render(const data::Json& messages, bool add_generation_prompt) const;
  /// The id of the token with a role such as "eos_token".
  std::optional<int64_t> special_id(const std::string& role) const;

  data::TokenizerPipeline pipeline;
  data::Json special_tokens = data::Json::object();  // The text of each, by its role.
  std::optional<int64_t> max_length;
  std::optional<data::JinjaTemplate> chat_template;
  /// Why the template was refused. That is raised only when a chat needs it.
  std::string template_fault;
};

}  // namespace onnxgrad
