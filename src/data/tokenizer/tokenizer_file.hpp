// Reads the JSON of a tokenizer.json: its two large tables into flat lists, and the rest as a tree.
#pragma once

#include <nlohmann/json.hpp>

#include "data/tokenizer/vocabulary.hpp"

namespace onnxgrad::data::tokenizing {

struct TokenizerFile {
  /// The model's "vocab" and "merges" are empty here.
  nlohmann::json settings = nlohmann::json::object();
  StringList tokens;
  std::vector<int32_t> ids;    // For each token.
  std::vector<double> scores;  // For each token, if the vocabulary is a list as Unigram's is.
  StringList merges;           // The left and the right token of each, in turn.
};

TokenizerFile read_tokenizer_file(std::string_view json);

/// A view of a JSON value that checks types, and names the key in its errors. A missing member
/// reads as null, and null takes the fallback if there is one.
class Settings {
 public:
  explicit Settings(const nlohmann::json& value, std::string_view key = "the file")
      : value_(&value), key_(key) {}

  Settings operator[](std::string_view key) const;
  explicit operator bool() const { return !value_->is_null(); }
  bool is_list() const { return value_->is_array(); }
  void expect_object() const { expect(value_->is_object(), "an object"); }

  std::string text(std::optional<std::string_view> fallback = std::nullopt) const;
  /// A text of exactly one character.
  std::string letter() const;
  bool flag(std::optional<bool> fallback = std::nullopt) const;
  double number(std::optional<double> fallback = std::nullopt) const;
  int64_t count(int64_t most = INT64_MAX) const;
  std::vector<Settings> list() const;
  /// The position of this text among `names`.
  int choice(const std::vector<std::string>& names,
             std::optional<std::string_view> fallback = std::nullopt) const;

  /// This stage, or none if it is null, or those in the list `key` if it is a "Sequence".
  std::vector<Settings> steps(std::string_view key) const;
  /// Refuses this stage by the name of its type.
  [[noreturn]] void refuse() const;

 private:
  void expect(bool is_met, std::string_view what) const;

  const nlohmann::json* value_;
  std::string_view key_;
};

}  // namespace onnxgrad::data::tokenizing
