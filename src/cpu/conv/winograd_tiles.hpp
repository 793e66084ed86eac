// How Winograd convolution cuts the result into tiles, and a window of any size into pieces of at
// most 3x3 taps, called folds. Along an axis where a fold has a single tap, a tile has a single
// result, and nothing is transformed. Axes 0, 1 and 2 are depth, height and width.
#pragma once

#include "cpu/conv/geometry.hpp"

namespace onnxgrad::cpu {

constexpr int kMostPlanes = 36;

/// A tile's extent along one axis: up to four results, which lie one dilation apart.
struct Span {
  int64_t first, count;

  /// The last of the six transformed points is needed only for a fourth result.
  bool is_short() const { return count < 4; }
};

struct Tile {
  int64_t slice;  // Which 2-D slice of the result, counted over samples and depth.
  Span down, across;
  bool continues;  // The previous tile is its left neighbour in the image.
};

/// A piece of the window with up to 3x3 taps, which lie one stride apart. The folds' results are
/// summed by treating them as more channels, so each adds all channels to the GEMMs' K once more.
struct Fold {
  int64_t depth, top, left;  // Its first tap.
};

class Tiling {
 public:
  /// For any pass of a convolution. A data gradient's window is flipped.
  explicit Tiling(const ir::Launch& launch);

  /// Returns `size` if axis `index` (1 or 2) is transformed, and otherwise 1. `size` is 6 to count
  /// points, 4 to count results, or 3 to count taps.
  int side(size_t index, int size) const { return taps_[index] > 1 ? size : 1; }
  int area(int size) const { return side(1, size) * side(2, size); }
  int planes() const { return area(6); }
  /// Whether a plane contributes. Along an axis with two taps, the last of the six points does not.
  bool is_used(int plane) const {
    return (taps_[1] == 3 || plane / side(2, 6) < 5) && (taps_[2] == 3 || plane % side(2, 6) < 5);
  }
  /// The next plane that is used, wrapping around to 0 after the last.
  int after(int plane) const;

  /// A data gradient with strides goes over the tiles once for each phase of its result.
  int64_t phases() const {
    return std::ssize(geometry_.phases[1]) * std::ssize(geometry_.phases[2]);
  }
  void choose_phase(int64_t phase);
  const AxisGeometry& axis(size_t index) const { return axes_[index]; }

  int64_t count() const { return slices_ * std::ssize(down_) * std::ssize(across_); }
  Tile tile(int64_t index) const;
  /// The GEMMs' rows, summed over all planes, without those that short tiles and folds skip.
  int64_t points() const;

  int64_t folds() const { return std::ssize(folds_); }
  const Fold& fold(int64_t index) const { return folds_[index]; }
  /// The index in the whole window of a fold's tap, or -1 if it lies beyond the window.
  int64_t tap_number(const Fold& fold, int64_t tap) const;

  /// The index in the result of the first pixel in row `row` of a tile.
  int64_t pixel_of(const Tile& tile, int64_t row) const;
  /// The distance in pixels between neighbouring results in a row of a tile.
  int64_t spacing() const { return axes_[2].dilation * axes_[2].step; }

 private:
  ConvGeometry geometry_;
  std::array<AxisGeometry, 3> axes_;
  Sizes taps_;  // The most taps that a fold has along each axis.
  int64_t slices_;
  std::vector<Span> down_, across_;
  std::vector<Fold> folds_;
};

/// Assigns each tile of a block its row in the planes. A tile that is short along an axis does not
/// need that axis's last point. So tiles are sorted by Kind, which makes the rows that any plane
/// needs one contiguous range.
class TileRows {
 public:
  TileRows(const Tiling& tiling, Range tiles);

  /// The rows that `plane` must multiply.
  Range of_plane(int plane) const;
  /// The row of `tile`. Call it once for each tile of the block, in order.
  int64_t next(const Tile& tile) { return next_[kind_of(tile)]++; }

 private:
  // Short in height, in neither direction, in width, or in both.
  enum Kind : uint8_t { Low, Whole, Narrow, Small };
  static Kind kind_of(const Tile& tile) {
    if (tile.down.is_short()) return tile.across.is_short() ? Small : Low;
    return tile.across.is_short() ? Narrow : Whole;
  }

  int points_across_;
  std::array<int64_t, 5> starts_{}, next_{};
};

}  // namespace onnxgrad::cpu
