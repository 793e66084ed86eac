// Text to token ids and back, by a tokenizer.json and the files beside it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace onnxgrad {

/// One turn of a chat. The role is mostly "system", "user" or "assistant".
struct Message {
  std::string role, content;
};

/// A handle, which any number of threads may use at once.
class Tokenizer {
 public:
  /// `path` is a folder that holds a tokenizer.json, or that file.
  explicit Tokenizer(const std::filesystem::path& path);

  /// The ids of one text or of a pair. They are never padded or cut.
  std::vector<int64_t> encode(std::string_view text,
                              std::optional<std::string_view> pair = std::nullopt,
                              bool add_special_tokens = true) const;
  std::string decode(const std::vector<int64_t>& ids, bool skip_special_tokens = true) const;

  /// The text that the chat template gives.
  std::string chat(const std::vector<Message>& messages, bool add_generation_prompt = false) const;
  /// The same for any variables of the template, such as `messages` and `tools`, as a JSON object.
  std::string chat_from_json(std::string_view variables) const;

  /// The largest id, plus one.
  int64_t size() const;

  struct State;
  /// For the library's own use.
  const State& state() const { return *state_; }

 private:
  std::shared_ptr<const State> state_;
};

}  // namespace onnxgrad
#pragma GCC visibility pop
