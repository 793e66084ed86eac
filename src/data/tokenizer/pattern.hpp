// What Split and Replace look for: a plain string, or a regular expression that Oniguruma runs.
#pragma once

#include <functional>
#include <memory>

#include "data/tokenizer/budget.hpp"
#include "data/tokenizer/tokenizer_file.hpp"

struct re_pattern_buffer;

namespace onnxgrad::data::tokenizing {

class Pattern {
 public:
  Pattern(std::string source, bool is_regex);
  /// From {"String": ...} or {"Regex": ...}.
  explicit Pattern(Settings settings);

  /// Calls `visit(begin, end)` for each match, from the left. Matches may be empty.
  using Visit = std::function<void(size_t, size_t)>;
  void find_all(std::string_view text, Budget& budget, const Visit& visit) const;

 private:
  void search_all(std::string_view text, Budget& budget, const Visit& visit) const;

  std::string source_;
  std::shared_ptr<re_pattern_buffer> regex_;
};

}  // namespace onnxgrad::data::tokenizing
