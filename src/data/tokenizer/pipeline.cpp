// Builds the stages of a tokenizer from its file, and runs them in order.
#include "data/tokenizer/pipeline.hpp"

#include "core/text.hpp"
#include "data/tokenizer/added_tokens.hpp"
#include "data/tokenizer/post_processor.hpp"
#include "data/tokenizer/stages.hpp"

namespace onnxgrad::data {

using tokenizing::Budget;
using tokenizing::Piece;

struct TokenizerPipeline::Stages {
  tokenizing::Vocabulary vocabulary;
  tokenizing::AddedTokens added;
  std::vector<tokenizing::Normalizer> normalizers;
  std::vector<tokenizing::PreTokenizer> pre_tokenizers;
  tokenizing::WordModel model;  // Refers to `vocabulary`.
  tokenizing::PostProcessor post_processor;
  std::vector<tokenizing::Decoder> decoders;
};

TokenizerPipeline::TokenizerPipeline(std::string_view json) {
  using namespace tokenizing;
  TokenizerFile file = read_tokenizer_file(json);
  if (!file.settings.contains("model")) fail("not a tokenizer: it has no \"model\"");
  const Settings root(file.settings);
  const auto all = std::make_shared<Stages>();
  const auto build = [&](const char* key, auto& stage, auto make) {
    within(key, [&] { stage = make(root[key]); });
  };
  build("normalizer", all->normalizers, make_normalizers);
  build("pre_tokenizer", all->pre_tokenizers, make_pre_tokenizers);
  build("post_processor", all->post_processor, [](Settings each) { return PostProcessor(each); });
  build("decoder", all->decoders, make_decoders);
  build("model", all->model, [&](Settings each) {
    all->vocabulary = Vocabulary(std::move(file.tokens), std::move(file.ids));
    return make_model(each, file, all->vocabulary);
  });
  build("added_tokens", all->added, [&](Settings each) {
    Budget budget(json.size());
    return AddedTokens(each, all->vocabulary, all->normalizers, budget);
  });
  stages_ = all;
}

std::vector<int64_t> TokenizerPipeline::tokenize(std::string_view text) const {
  if (!is_utf8(text)) fail("the text is not valid UTF-8");
  std::vector<int64_t> ids;
  if (text.empty()) return ids;
  ids.reserve(text.size() / 4 + 4);
  Budget budget(text.size());
  const tokenizing::Downstream words{stages_->pre_tokenizers, stages_->model, budget, ids};
  const auto between_tokens = [&](Piece piece) {
    const tokenizing::Text normal = normalize(stages_->normalizers, piece, budget);
    stages_->added.split(normal.piece(), true, ids, std::cref(words));
  };
  const Piece whole{text, tokenizing::letter_at(text, 0).size};
  stages_->added.split(whole, false, ids, std::cref(between_tokens));
  return ids;
}

Encoding TokenizerPipeline::with_special_tokens(std::vector<int64_t> first,
                                                std::optional<std::vector<int64_t>> second,
                                                int64_t max_length) const {
  return stages_->post_processor.apply(std::move(first), std::move(second), max_length);
}

std::string TokenizerPipeline::decode(std::span<const int64_t> ids,
                                      bool skip_special_tokens) const {
  tokenizing::StringList tokens;
  for (const int64_t id : ids) {
    std::optional<std::string_view> token = stages_->added.token_of(id);
    if (!token) token = stages_->vocabulary.token_of(id);
    if (token && !(skip_special_tokens && stages_->added.is_special(*token))) tokens.add(*token);
  }
  Budget budget(tokens.joined().size() + tokens.size());
  for (const tokenizing::Decoder& decoder : stages_->decoders) {
    tokens = decoder(tokens, budget);
    budget.spend_bytes(tokens.joined().size());
  }
  return tokens.joined();
}

std::optional<int64_t> TokenizerPipeline::id_of(std::string_view token) const {
  int32_t id = stages_->added.find(token);
  if (id == tokenizing::kNoId) id = stages_->vocabulary.find(token);
  if (id == tokenizing::kNoId) return std::nullopt;
  return id;
}

bool TokenizerPipeline::is_special(int64_t id) const { return stages_->added.is_special(id); }

int64_t TokenizerPipeline::size() const {
  return std::max(stages_->vocabulary.id_limit(), stages_->added.id_limit());
}

}  // namespace onnxgrad::data
