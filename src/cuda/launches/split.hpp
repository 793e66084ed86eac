// Maps the index space of an expression or reduction to CUDA threads and blocks.
#pragma once

#include "cuda/gpu.hpp"
#include "cuda/source.hpp"

namespace onnxgrad::cuda {

/// Splits the index space into kept and reduced axes. For output k and term r, the expression's
/// index is the offset of k in `kept` plus that of r in `reduced`. The threads along x run through
/// the innermost axis, `width` elements each. The blocks along y divide the terms among them, if
/// there are many. All of this depends only on sizes, so sums are deterministic.
struct Split {
  /// `target` is a store's view, whose axes of stride 0 are reduced. `widest` is the limit on
  /// `width`, and a power of two.
  Split(const View& target, int64_t widest);

  /// A store's view without its reduced axes.
  static View kept_of(const View& target);
  bool operator==(const Split& other) const { return kept == other.kept; }

  View kept, reduced;
  bool reduces_innermost;
  int64_t width;
  Grid grid;
};

}  // namespace onnxgrad::cuda
