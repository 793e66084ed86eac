// The C interface's functions for tokenizers, generating and predicting.
#include "handles.hpp"

using namespace onnxgrad;
using namespace onnxgrad::c;

namespace {

const Tokenizer& tokenizer_in(const onnxgrad_tokenizer* handle) {
  return needed(handle, "tokenizer")->tokenizer;
}

std::vector<Message> messages_of(const char* const* roles, const char* const* contents,
                                 size_t count) {
  std::vector<Message> messages;
  for (size_t i = 0; i < count; ++i) {
    messages.push_back({needed(needed(roles, "roles")[i], "a role"),
                        needed(needed(contents, "contents")[i], "a content")});
  }
  return messages;
}

GenerateOptions generate_options(const onnxgrad_options* options, onnxgrad_on_text on_text,
                                 void* context) {
  GenerateOptions chosen =
      settings_for(options, "generating", {settings::Topic::Generating}).generate;
  chosen.on_text = [=](std::string_view piece) {
    if (on_text != nullptr && on_text(piece.data(), piece.size(), context) != 0) throw Cancelled();
  };
  return chosen;
}

PredictOptions predict_options(const onnxgrad_options* options) {
  return settings_for(options, "predicting", {settings::Topic::Predicting}).predict;
}

std::string json_lines(const std::vector<Prediction>& rows) {
  std::string text;
  for (const Prediction& row : rows) text += to_json(row) + "\n";
  return text;
}

}  // namespace

onnxgrad_error* onnxgrad_tokenizer_load(const char* path, onnxgrad_tokenizer** tokenizer) {
  return made(tokenizer, [&] { return Tokenizer(needed(path, "path")); });
}

onnxgrad_error* onnxgrad_tokenizer_encode(const onnxgrad_tokenizer* tokenizer, const char* text,
                                          size_t size, int add_special_tokens,
                                          onnxgrad_bytes** ids) {
  return made(ids, [&] {
    const std::vector<int64_t> all =
        tokenizer_in(tokenizer).encode(bytes_at(text, size), std::nullopt, add_special_tokens != 0);
    return std::string(bytes_at(all.data(), all.size() * sizeof(int64_t)));
  });
}

onnxgrad_error* onnxgrad_tokenizer_decode(const onnxgrad_tokenizer* tokenizer, const int64_t* ids,
                                          size_t count, int skip_special_tokens,
                                          onnxgrad_bytes** text) {
  return made(text, [&] {
    std::vector<int64_t> all;
    if (count > 0) all.assign(needed(ids, "ids"), ids + count);
    return tokenizer_in(tokenizer).decode(all, skip_special_tokens != 0);
  });
}

onnxgrad_error* onnxgrad_tokenizer_chat(const onnxgrad_tokenizer* tokenizer,
                                        const char* const* roles, const char* const* contents,
                                        size_t count, int add_generation_prompt,
                                        onnxgrad_bytes** text) {
  return made(text, [&] {
    return tokenizer_in(tokenizer).chat(messages_of(roles, contents, count),
                                        add_generation_prompt != 0);
  });
}

int64_t onnxgrad_tokenizer_size(const onnxgrad_tokenizer* tokenizer) {
  return tokenizer == nullptr ? 0 : tokenizer->tokenizer.size();
}

void onnxgrad_tokenizer_release(onnxgrad_tokenizer* tokenizer) { delete tokenizer; }

onnxgrad_error* onnxgrad_model_tokenizer(const onnxgrad_model* model,
                                         onnxgrad_tokenizer** tokenizer) {
  return made(tokenizer, [&] { return model_in(model).tokenizer(); });
}

onnxgrad_error* onnxgrad_model_generate(onnxgrad_model* model, const char* prompt,
                                        const onnxgrad_options* options, onnxgrad_on_text on_text,
                                        void* context, onnxgrad_bytes** reply) {
  return made(reply, [&] {
    return model_in(model).generate(needed(prompt, "prompt"),
                                    generate_options(options, on_text, context));
  });
}

onnxgrad_error* onnxgrad_model_chat(onnxgrad_model* model, const char* const* roles,
                                    const char* const* contents, size_t count,
                                    const onnxgrad_options* options, onnxgrad_on_text on_text,
                                    void* context, onnxgrad_bytes** reply) {
  return made(reply, [&] {
    return model_in(model).generate(messages_of(roles, contents, count),
                                    generate_options(options, on_text, context));
  });
}

onnxgrad_error* onnxgrad_model_predict(onnxgrad_model* model, const onnxgrad_data* data,
                                       const onnxgrad_options* options, onnxgrad_bytes** lines) {
  return made(lines, [&] {
    return json_lines(
        model_in(model).predict(needed(data, "data")->data, predict_options(options)));
  });
}

onnxgrad_error* onnxgrad_model_predict_texts(onnxgrad_model* model, const char* const* texts,
                                             size_t count, const onnxgrad_options* options,
                                             onnxgrad_bytes** lines) {
  return made(lines, [&] {
    return json_lines(
        model_in(model).predict_texts(listed(texts, count), predict_options(options)));
  });
}
