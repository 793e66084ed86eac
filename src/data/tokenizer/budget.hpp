// A bound on the work for one text, in proportion to its size. Without it, a file's regular
// expression could backtrack for years, and a chain of replacements could fill the memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/fail.hpp"

namespace onnxgrad::data::tokenizing {

class Budget {
 public:
  explicit Budget(size_t bytes) : left_((1 << 24) + 1024 * static_cast<int64_t>(bytes)) {}

  /// For steps of backtracking. False if the budget is used up.
  bool spend(size_t steps) { return (left_ -= static_cast<int64_t>(steps)) >= 0; }
  /// For text that a stage writes.
  void spend_bytes(size_t bytes) {
    if (!spend(4 * bytes)) fail("the tokenizer makes the text hundreds of times longer");
  }

 private:
  int64_t left_;
};

}  // namespace onnxgrad::data::tokenizing
