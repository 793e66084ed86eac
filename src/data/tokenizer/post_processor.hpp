// Puts special tokens around one text or a pair, such as [CLS] A [SEP] B [SEP]. Every kind of
// post-processor is held as such a template.
#pragma once

#include "data/tokenizer/pipeline.hpp"
#include "data/tokenizer/tokenizer_file.hpp"

namespace onnxgrad::data::tokenizing {

class PostProcessor {
 public:
  PostProcessor() = default;
  explicit PostProcessor(Settings settings);

  Encoding apply(std::vector<int64_t> first, std::optional<std::vector<int64_t>> second,
                 int64_t max_length) const;

 private:
  static constexpr int64_t kFirst = -1, kSecond = -2;
  struct Item {
    int64_t id;  // A special token, or one of the two texts.
    int64_t type_id;
  };
  static std::vector<Item> read_template(Settings items, Settings special_tokens);

  std::vector<Item> single_{{kFirst, 0}}, pair_{{kFirst, 0}, {kSecond, 1}};
};

}  // namespace onnxgrad::data::tokenizing
