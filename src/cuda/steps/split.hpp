// How the indices of an expression are shared out among threads.
#pragma once

#include "cuda/gpu.hpp"
#include "cuda/source.hpp"

namespace onnxgrad::cuda {

/// An index is the offset of a kept number in `kept`, plus that of a reduced number in `reduced`.
/// The threads along x run through the innermost axis, `width` elements each. Along y, the grid
/// parts the reduced numbers. All follows from sizes alone, so sums repeat bit for bit.
struct Split {
  /// `target` is a store's view, whose axes of stride 0 are reduced. `widest` is a power of two.
  Split(const View& target, int64_t widest, bool may_part = true);

  /// What a store with this split keeps of its view.
  static View kept_of(const View& target);
  bool operator==(const Split& other) const { return kept == other.kept; }

  View kept, reduced;
  bool reduces_innermost;
  int64_t width;
  Grid grid;
};

}  // namespace onnxgrad::cuda
