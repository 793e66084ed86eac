// The stage between attention's GEMMs, in place on one block of queries in scratch. It turns the
// scores S = Q K^T into probabilities, P = dropout(softmax(select(visible, scale * S, fill) +
// bias)). In the backward pass it also turns dP into the score gradients dS.
#pragma once

#include <optional>

#include "cpu/gemm/microkernel.hpp"

namespace onnxgrad::cpu {

/// The rows `rows` of one head of a [heads..., positions, width] operand or result.
Matrix rows_of_head(const Frame& frame, const ir::View& view, int64_t head, Range rows);

class MaskedSoftmax {
 public:
  /// Reserves scratch in `owner` for blocks of `rows` queries. With `narrows`, P and dS are bf16.
  MaskedSoftmax(const KernelSpec& spec, Kernel& owner, int64_t rows, bool narrows);

  /// The state of one worker while it processes one head.
  struct HeadWork {
    const Frame& frame;
    std::byte* scratch;
    int64_t head;
    /// Caches the visibility mask and the bias once they are read, if they are the same for all
    /// queries.
    std::array<std::optional<Lines<const float>>, 2> masks{};
  };

  /// How many leading keys the queries `rows` need, rounded up to whole panels of B. The masks give
  /// all later keys a probability of exactly zero.
  int64_t reach(HeadWork& work, Range rows) const;
  /// Where the caller must put S = Q K^T or, if `of_gradient`, dP = dO V^T.
  Lines<float> products(const HeadWork& work, bool of_gradient) const;
  /// Queues for prefetching the rows of a large bias, or of its gradient, that `compute` will need.
  void prefetch(const HeadWork& work, bool of_gradient, Range rows, Prefetcher& prefetcher) const;
  /// Turns S into P. In the backward pass it also turns dP into dS, and writes the bias's gradient
  /// if that is asked for.
  void compute(HeadWork& work, Range rows, int64_t keys, Prefetcher& prefetcher) const;
  /// P or, if `of_gradient`, dS, after `compute`. Rows of bf16 are zero-padded to a multiple of KR.
  Matrix result(const HeadWork& work, bool of_gradient, Range rows, int64_t keys) const;

 private:
  Lines<const float> mask_rows(HeadWork& work, int operand, Range rows, int64_t keys) const;
  Scores masks_of(HeadWork& work, Range rows, int64_t keys) const;

  const Simd& simd_;
  const ir::Launch& launch_;
  bool narrows_;
  int64_t queries_, keys_, pitch_;
  int64_t together_;  // Rows per call of the inner loop, few enough to stay in L1.
  std::array<Scratch<float>, 2> products_, masks_;
  Scratch<float> drawn_;  // Dropout's uniform random numbers.
};

}  // namespace onnxgrad::cpu
