// Generates a reply: greedily, or by sampling with a temperature from the top-k and top-p tokens.
#include <cmath>
#include <numeric>

#include "core/interrupt.hpp"
#include "core/random.hpp"
#include "core/shape.hpp"
#include "core/text.hpp"
#include "data/text/chats.hpp"
#include "options/schema.hpp"
#include "tasks/task.hpp"
#include "tasks/text/decoding.hpp"

namespace onnxgrad {
namespace {

int64_t choose_token(const std::vector<float>& logits, const GenerateOptions& options,
                     uint64_t counter) {
  if (std::ranges::any_of(logits, [](float logit) { return std::isnan(logit); }))
    fail("the model's logits are NaN");
  const auto best = std::ranges::max_element(logits);
  if (options.temperature == 0) return best - logits.begin();
  std::vector<int64_t> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  if (options.top_k || options.top_p < 1) {
    const int64_t count = std::min(options.top_k.value_or(kMaxElements), std::ssize(tokens));
    std::ranges::partial_sort(tokens, tokens.begin() + count, {},
                              [&](int64_t token) { return std::pair(-logits[token], token); });
    tokens.resize(count);
  }
  std::vector<double> sums;  // Of the probabilities so far, before they are normalised.
  for (const int64_t token : tokens)
    sums.push_back((sums.empty() ? 0 : sums.back()) +
                   std::exp((logits[token] - *best) / options.temperature));
  const auto reach = [&](double sum) {
    return std::min(std::ranges::lower_bound(sums, sum), sums.end() - 1);
  };
  const double fraction = 0x1p-53 * static_cast<double>(random_bits(options.seed, counter) >> 11);
  return tokens[reach(fraction * *reach(options.top_p * sums.back())) - sums.begin()];
}

/// `prompt` is a text, or a list of messages.
std::vector<int64_t> prompt_tokens(const TextModel& model, const data::Json& prompt) {
  const Tokenizer::State& tokenizer = model.tokenizer;
  if (!prompt.is_string()) data::check_messages(prompt, "messages");
  if (model.kind == TextModel::EncoderDecoder && prompt.is_string())
    return model.encode(prompt.get<std::string>(), std::nullopt, kMaxElements).ids;
  if (tokenizer.has_chat_template() || !prompt.is_string()) {
    return tokenizer.pipeline.tokenize(tokenizer.render(
        prompt.is_string() ? data::Json::array({{{"role", "user"}, {"content", prompt}}}) : prompt,
        true));
  }
  std::vector<int64_t> ids = model.encode_start(prompt.get<std::string>());
  if (const auto start = tokenizer.special_id("bos_token"); ids.empty() && start) ids = {*start};
  if (ids.empty()) fail("the prompt is empty");
  return ids;
}

void require_decoder(const TextModel& model) {
  if (model.kind != TextModel::Decoder && model.kind != TextModel::EncoderDecoder)
    fail("the model is {}, which cannot generate text: use predict", model.description());
  if (model.kind == TextModel::EncoderDecoder && !model.settings.decoder_start_id)
    fail("config.json has no decoder_start_token_id");
}

std::string reply_to(const TextModel& model, Decoding& decoding, const data::Json& prompt,
                     const GenerateOptions& options) {
  std::vector<int64_t> ids = prompt_tokens(model, prompt), reply;
  const int64_t positions = model.positions.value_or(kMaxElements);
  if (std::ssize(ids) > positions)
    fail("the prompt has {} tokens, but the model takes at most {}", ids.size(), positions);
  const bool encodes = model.kind == TextModel::EncoderDecoder;
  decoding.start(encodes ? std::exchange(ids, {model.settings.decoder_start_id.value_or(0)})
                         : std::vector<int64_t>());
  std::string shown;
  const auto show = [&](const std::string& text) {
    if (!options.on_text || text.size() == shown.size() || !text.starts_with(shown)) return;
    options.on_text(std::string_view(text).substr(shown.size()));
    shown = text;
  };
  while (std::ssize(reply) < options.max_tokens && std::ssize(ids) <= positions) {
    poll_interrupt();
    int64_t token = choose_token(decoding.next_logits(ids), options, reply.size());
    if (encodes && reply.empty()) token = model.settings.forced_first_id.value_or(token);
    if (contains(model.end_ids, token)) break;
    ids.push_back(reply.emplace_back(token));
    if (!options.on_text) continue;
    // A character whose bytes are split among tokens waits for the rest.
    const std::string text = model.tokenizer.pipeline.decode(reply, true);
    if (!text.ends_with("\uFFFD")) show(text);
  }
  std::string text = model.tokenizer.pipeline.decode(reply, true);
  show(text);
  return text;
}

std::string generate_from(Model::State& state, const data::Json& prompt,
                          const GenerateOptions& options) {
  check_fields(options);
  const TextModel model(state);
  require_decoder(model);
  Decoding decoding(model);
  return reply_to(model, decoding, prompt, options);
}

}  // namespace

void predict_replies(const RowJob& job, std::vector<Prediction>& predictions) {
  require_decoder(job.model());
  std::vector<data::Json> prompts(job.rows.size());
  job.rows.each([&](int64_t index, const data::Json& row) {
    data::Json& prompt = prompts[index] = data::field_of(row, job.rows.text_keys()[0]);
    // A chat that has its last answer already is answered again.
    if (prompt.is_array() && prompt.size() > 1 &&
        data::member(prompt.back(), "role") == "assistant")
      prompt.erase(prompt.size() - 1);
  });
  Decoding decoding(job.model());
  for (int64_t index = 0; index < job.rows.size(); ++index) {
    predictions[index].emplace_back("value", within(job.rows.place(index), [&] {
                                      return reply_to(job.model(), decoding, prompts[index], {});
                                    }));
  }
}

std::string Model::generate(std::string_view prompt, const GenerateOptions& options) {
  if (!is_utf8(prompt)) fail("the prompt is not UTF-8");
  return generate_from(*state_, prompt, options);
}

std::string Model::generate(const std::vector<Message>& messages, const GenerateOptions& options) {
  return generate_from(*state_, data::json_of(messages), options);
}

}  // namespace onnxgrad
