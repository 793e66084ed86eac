// Between attention's products: masks, softmax and dropout, on scores that lie in scratch.
#pragma once

#include <optional>

#include "cpu/gemm/microkernel.hpp"

namespace onnxgrad::cpu {

/// Some rows of one head of an operand or a result.
Matrix rows_of_head(const Frame& frame, const ir::View& view, int64_t head, Range rows);

class MaskedSoftmax {
 public:
  /// With room for `rows` queries. If it `narrows`, what it gives is bfloat16.
  MaskedSoftmax(const KernelSpec& spec, Kernel& owner, int64_t rows, bool narrows);

  /// A worker at one head.
  struct HeadWork {
    const Frame& frame;
    std::byte* scratch;
    int64_t head;
    /// The two masks, once they are read, if all their rows are the same.
    std::array<std::optional<Lines<const float>>, 2> masks{};
  };

  /// How many keys `rows` need, in whole panels.
  int64_t reach(HeadWork& work, Range rows) const;
  /// Where the products go: of queries and keys, or of the arriving gradient and values.
  Lines<float> products(const HeadWork& work, bool of_gradient) const;
  /// Adds the rows of a large bias, or of its gradient, that `compute` will need.
  void prefetch(const HeadWork& work, bool of_gradient, Range rows, Prefetcher& prefetcher) const;
  /// From the products to the shares, and backwards to the gradients of the scores and of the bias.
  void compute(HeadWork& work, Range rows, int64_t keys, Prefetcher& prefetcher) const;
  /// What that has left in place of the products. Narrow rows are padded with zeros to whole steps.
  Matrix result(const HeadWork& work, bool of_gradient, Range rows, int64_t keys) const;

 private:
  Lines<const float> mask_rows(HeadWork& work, int operand, Range rows, int64_t keys) const;
  Scores masks_of(HeadWork& work, Range rows, int64_t keys) const;

  const Simd& simd_;
  const ir::Launch& launch_;
  bool narrows_;
  int64_t queries_, keys_, pitch_;
  int64_t together_;  // Rows that stay in the first-level cache through the softmax.
  std::array<Scratch<float>, 2> products_, masks_;
  Scratch<float> drawn_;
};

}  // namespace onnxgrad::cpu
