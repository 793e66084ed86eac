// How Winograd's convolution cuts an image into tiles, and a window into pieces of 3x3. Along an
// axis where a piece has one tap, a tile has one result, and nothing is transformed.
#pragma once

#include "cpu/conv/geometry.hpp"

namespace onnxgrad::cpu {

constexpr int kMostPlanes = 36;

/// Up to four results along one axis, as far apart as the window's taps.
struct Span {
  int64_t first, count;

  /// Only a fourth result needs the last of the six points.
  bool is_short() const { return count < 4; }
};

struct Tile {
  int64_t slice;  // Of the result, counted over samples and depth.
  Span down, across;
  bool continues;  // Its left neighbour is the tile before it.
};

/// One piece of a window, whose taps lie a stride apart. Each brings all channels once more into
/// the depth of the products.
struct Fold {
  int64_t depth, top, left;  // Its first tap.
};

class Tiling {
 public:
  /// For any pass of a convolution. A data gradient's window is flipped.
  explicit Tiling(const ir::Launch& launch);

  /// Along axis 1 or 2, of what has `size` where it is transformed: 6 points, 4 results or 3 taps.
  int side(size_t index, int size) const { return taps_[index] > 1 ? size : 1; }
  int area(int size) const { return side(1, size) * side(2, size); }
  int planes() const { return area(6); }
  /// Only a third tap needs the last of the six points.
  bool is_used(int plane) const {
    return (taps_[1] == 3 || plane / side(2, 6) < 5) && (taps_[2] == 3 || plane % side(2, 6) < 5);
  }
  /// The next that is used, or the first after the last.
  int after(int plane) const;

  /// A data gradient with strides goes over the tiles once for each phase of its result.
  int64_t phases() const {
    return std::ssize(geometry_.phases[1]) * std::ssize(geometry_.phases[2]);
  }
  void choose_phase(int64_t phase);
  const AxisGeometry& axis(size_t index) const { return axes_[index]; }

  int64_t count() const { return slices_ * std::ssize(down_) * std::ssize(across_); }
  Tile tile(int64_t index) const;
  /// The rows of all planes that are multiplied.
  int64_t points() const;

  int64_t folds() const { return std::ssize(folds_); }
  const Fold& fold(int64_t index) const { return folds_[index]; }
  /// The number in the weights of one of a fold's taps, or -1 beyond the window.
  int64_t tap_number(const Fold& fold, int64_t tap) const;

  /// In the result, of the first in one of the tile's rows.
  int64_t pixel_of(const Tile& tile, int64_t row) const;
  /// Between neighbours in such a row.
  int64_t spacing() const { return axes_[2].dilation * axes_[2].step; }

 private:
  ConvGeometry geometry_;
  std::array<AxisGeometry, 3> axes_;
  Sizes taps_;  // The most that a fold has.
  int64_t slices_;
  std::vector<Span> down_, across_;
  std::vector<Fold> folds_;
};

/// Which row of the planes each tile of a block takes. They are sorted, so that the planes of the
/// last points can leave the short ones out.
class TileRows {
 public:
  TileRows(const Tiling& tiling, Range tiles);

  Range of_plane(int plane) const;
  /// To be asked for each tile in turn.
  int64_t next(const Tile& tile) { return next_[kind_of(tile)]++; }

 private:
  enum Kind : uint8_t { Low, Whole, Narrow, Small };
  static Kind kind_of(const Tile& tile) {
    if (tile.down.is_short()) return tile.across.is_short() ? Small : Low;
    return tile.across.is_short() ? Narrow : Whole;
  }

  int points_across_;
  std::array<int64_t, 5> starts_{}, next_{};
};

}  // namespace onnxgrad::cpu
