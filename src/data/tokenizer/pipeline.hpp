// The tokenizer that a Hugging Face tokenizer.json describes: added tokens, normalizer,
// pre-tokenizer, model and post-processor from text to ids, and a decoder back. It gives the ids of
// the `tokenizers` library. The file's own padding and truncation are ignored.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace onnxgrad::data {

struct Encoding {
  std::vector<int64_t> ids, type_ids;
  bool was_cut = false;
};

/// Cheap to copy. Threads may share one, and take no lock.
class TokenizerPipeline {
 public:
  explicit TokenizerPipeline(std::string_view json);

  /// Without the post-processor's special tokens. Invalid UTF-8 is an error.
  std::vector<int64_t> tokenize(std::string_view text) const;
  /// Applies the post-processor to one text or a pair. It first cuts their ends, the longer one
  /// first, so that the result has at most `max_length` ids.
  Encoding with_special_tokens(std::vector<int64_t> first,
                               std::optional<std::vector<int64_t>> second = std::nullopt,
                               int64_t max_length = INT64_MAX) const;
  /// Ids without a token are skipped, and bytes that are not UTF-8 become U+FFFD.
  std::string decode(std::span<const int64_t> ids, bool skip_special_tokens) const;

  std::optional<int64_t> id_of(std::string_view token) const;
  /// Whether `id` is an added token that is marked as special.
  bool is_special(int64_t id) const;
  /// The largest id + 1.
  int64_t size() const;

 private:
  struct Stages;
  std::shared_ptr<const Stages> stages_;
};

}  // namespace onnxgrad::data
