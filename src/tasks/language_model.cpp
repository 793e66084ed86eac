// A causal language model learns to predict each next token: of the assistant's turns in a chat, of
// the completion of a prompt, or of all of a text.
#include <cmath>

#include "core/shape.hpp"
#include "data/text/chats.hpp"
#include "graph/builders.hpp"
#include "tasks/task.hpp"
#include "train/inference.hpp"
#include "train/text_inputs.hpp"

namespace onnxgrad {
namespace {

using data::Json;

constexpr int64_t kUsualChatLength = 2048, kUsualWindow = 512;

/// A masked language model, or a tagger, has an output of the same form. Training one on the next
/// token, which it can see, would seem to work and teach it nothing.
void require_causal(const TextModel& model) {
  if (has_cache(model.model)) return;
  // Two texts that differ only in their second token must have equal logits at the first.
  std::vector<data::TokenSample> probes(2);
  for (const int64_t i : {0, 1}) probes[i].texts = {{{5, 6 + i}, {}}};
  const Tensors batch = data::samples_of_tokens(probes, {}, model.padding, {model.model.inputs})
                            .gather(std::array<int64_t, 2>{0, 1}, std::nullopt);
  const std::vector<double> first =
      infer(model.model, "first position", batch, {model.output}, [&](onnx::Lowering& lowering) {
        return ir::pick(lowering.value(model.output), 1, 0);
      }).to_vector<double>();
  double change = 0, size = 0;
  for (size_t i = 0, half = first.size() / 2; i < half; ++i) {
    change += std::abs(first[i] - first[half + i]);
    size += std::abs(first[i]);
  }
  if (change > 1e-4 * size)
    fail(
        "the model sees later tokens, as a masked language model or a tagger does, so it cannot "
        "learn the next one: export it for text-generation, or for feature-extraction");
}

Json as_messages(const Json& row, const std::string& key, const char* role) {
  const Json& value = data::field_of(row, key);
  if (value.is_string()) return Json::array({{{"role", role}, {"content", value}}});
  data::check_messages(value, key);
  return value;
}

/// All of `prompt` and `rest`, and then an end token. Only what follows the prompt is learned.
data::MarkedTokens plain_tokens(const TextModel& model, const std::string& prompt,
                                const std::string& rest) {
  data::MarkedTokens marked{model.encode_start(prompt + rest), {}};
  marked.are_learned.resize(
      prompt.empty() ? 0 : data::common_start(marked.ids, model.encode_start(prompt)));
  // A chat's end of turn does not end a document, if the tokenizer has a token for that.
  const std::optional<int64_t> end = model.tokenizer.special_id("eos_token");
  if (end || !model.end_ids.empty()) marked.ids.push_back(end ? *end : model.end_ids[0]);
  marked.are_learned.resize(marked.ids.size(), true);
  return marked;
}

data::MarkedTokens tokens_of_row(const RowJob& job, const Json& row, int64_t max_length) {
  const TextModel& model = job.model();
  const std::vector<std::string>& keys = job.rows.text_keys();
  const bool is_text = data::field_of(row, keys[0]).is_string() && keys[0] != "messages";
  if (is_text && keys.size() == 1) return plain_tokens(model, "", data::text_of(row, keys[0]));
  if (!model.tokenizer.has_chat_template()) {
    if (!is_text)
      fail(
          "the tokenizer has no chat template, so give each row a \"prompt\" and a \"completion\"");
    return plain_tokens(model, data::text_of(row, keys[0]), data::text_of(row, keys[1]));
  }
  // `generate` takes a prompt as a user's turn, so that is how it is learned.
  if (keys.size() == 1) data::check_messages(data::field_of(row, keys[0]), keys[0]);
  Json messages = as_messages(row, keys[0], "user");
  const size_t first = keys.size() == 1 ? 0 : messages.size();
  if (keys.size() == 2) {
    for (const Json& message : as_messages(row, keys[1], "assistant")) messages.push_back(message);
  }
  return data::tokenize_chat(model.tokenizer, messages, data::member(row, "tools"), first,
                             model.end_ids, max_length);
}

/// Tokens `start` to `end`: each but the last is an input, whose target is the one after it.
data::TokenSample window_of(const data::MarkedTokens& marked, size_t start, size_t end) {
  while (end > start && !marked.are_learned[end - 1]) --end;
  data::TokenSample sample{{{}}};
  for (size_t at = start; at + 1 < end; ++at) {
    sample.texts[0].ids.push_back(marked.ids[at]);
    sample.targets.push_back(marked.are_learned[at + 1] ? marked.ids[at + 1] : data::kNoTarget);
  }
  return sample;
}

data::Samples read_language(const RowJob& job, const data::Wanted& wanted) {
  const data::TextRows& rows = job.rows;
  if (wanted.inputs.empty()) return {};
  if (rows.text_keys().size() > 2)
    fail("a row may have a prompt and a completion, but not {}", quoted_list(rows.text_keys()));
  if (rows.text_keys() == std::vector<std::string>{"prompt"} && !wanted.labels.empty())
    fail("it has a \"prompt\", but no \"completion\": name both keys with --text");
  require_causal(job.model());
  const int64_t max_length = job.model().max_length(
      job.dataset.max_length, rows.is_document() ? kUsualWindow : kUsualChatLength);
  const auto most = static_cast<size_t>(max_length);
  std::vector<data::TokenSample> samples(rows.size());
  rows.each([&](int64_t index, const Json& row) {
    const data::MarkedTokens marked = tokens_of_row(job, row, max_length);
    samples[index] = window_of(marked, 0, std::min(marked.ids.size(), most));
    samples[index].texts[0].was_cut = marked.ids.size() > most && !rows.is_document();
    // A document's windows overlap by one token, so that each is predicted once.
    for (size_t start = most - 1; rows.is_document() && start + 1 < marked.ids.size();
         start += most - 1)
      samples.push_back(window_of(marked, start, std::min(marked.ids.size(), start + most)));
  });
  std::vector<std::string> skipped;
  for (int64_t index = 0; index < rows.size(); ++index) {
    if (!samples[index].targets.empty()) continue;
    skipped.push_back(fmt::format(
        "{}: {}", rows.place(index),
        samples[index].texts[0].was_cut
            ? fmt::format("its answer starts after the --max-length of {} tokens", max_length)
            : "it has no token to learn"));
  }
  if (skipped.size() == samples.size()) fail("no row is left to train on: {}", skipped[0]);
  if (constexpr size_t kMostNamed = 5; skipped.size() > kMostNamed + 1) {
    skipped[kMostNamed] = fmt::format("{} more such rows", skipped.size() - kMostNamed);
    skipped.resize(kMostNamed + 1);
  }
  std::erase_if(samples, [](const data::TokenSample& sample) { return sample.targets.empty(); });
  data::Samples read = data::samples_of_tokens(std::move(samples), {}, job.model().padding, wanted);
  read.skipped = std::move(skipped);
  return read;
}

}  // namespace

const Task kLanguageModel{.name = "language-model",
                          .kinds = {TextModel::Decoder},
                          // Chat data sets often carry a quality score, which is ignored. Other
                          // labels suggest that a classifier was meant.
                          .is_likely =
                              [](const RowJob& job) {
                                return job.rows.label_keys().empty() ||
                                       job.rows.label_keys()[0] == "score";
                              },
                          .read = read_language,
                          .loss = token_loss,
                          .measure = measure_perplexity,
                          .predict_rows = predict_replies};

}  // namespace onnxgrad
