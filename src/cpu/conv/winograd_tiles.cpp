// Lists the tiles and folds of a Winograd convolution. With a dilation d, the positions with the
// same remainder modulo d form an undilated convolution, and are tiled by themselves.
#include "cpu/conv/winograd_tiles.hpp"

#include <numeric>

namespace onnxgrad::cpu {
namespace {

/// Cuts an axis into tiles of 4 and then of 3 results, which need fewer points than a last tile
/// that overhangs: 14 is 4 + 4 + 3 + 3.
std::vector<Span> spans_along(const AxisGeometry& axis, int64_t longest) {
  std::vector<Span> spans;
  for (int64_t phase = 0; phase < std::min(axis.dilation, axis.count); ++phase) {
    const int64_t size = ceil_div(axis.count - phase, axis.dilation),
                  tiles = ceil_div(size, longest);
    for (int64_t index = 0, done = 0; index < tiles; ++index, done += spans.back().count) {
      const int64_t left = size - done;
      spans.push_back({phase + done * axis.dilation,
                       std::min({left, longest, int64_t{left > 3 * (tiles - index) ? 4 : 3}})});
    }
  }
  return spans;
}

int64_t most_taps(const std::vector<AxisGeometry>& phases) {
  return std::ranges::max(phases, {}, &AxisGeometry::taps).taps;
}

}  // namespace

Tiling::Tiling(const ir::Launch& launch)
    : geometry_(geometry_of(launch)),
      slices_(filtered_image_of(launch).shape[0] * geometry_.result[0]) {
  choose_phase(0);  // No other phase has more positions, so its tiles serve for all.
  std::array<std::vector<int64_t>, 3> firsts;
  for (size_t index = 0; index < firsts.size(); ++index) {
    const int64_t taps = most_taps(geometry_.phases[index]), stride = axis(index).stride;
    taps_[index] = index == 0 ? 1 : std::min<int64_t>(ceil_div(taps, stride), 3);
    for (int64_t tap = 0; tap < taps; ++tap) {
      if (tap / stride % taps_[index] == 0) firsts[index].push_back(tap);
    }
  }
  for (const int64_t depth : firsts[0]) {
    for (const int64_t top : firsts[1]) {
      for (const int64_t left : firsts[2]) folds_.push_back({depth, top, left});
    }
  }
  down_ = spans_along(axis(1), side(1, 4));
  across_ = spans_along(axis(2), side(2, 4));
  std::ranges::sort(down_, {}, &Span::first);
}

int Tiling::after(int plane) const {
  do {
    plane = plane + 1 < planes() ? plane + 1 : 0;
  } while (!is_used(plane));
  return plane;
}

void Tiling::choose_phase(int64_t phase) {
  const auto [down, across] = divide(phase, std::ssize(geometry_.phases[2]));
  axes_ = {geometry_.phases[0][0], geometry_.phases[1][down], geometry_.phases[2][across]};
}

Tile Tiling::tile(int64_t index) const {
  const auto [line, column] = divide(index, std::ssize(across_));
  const auto [slice, row] = divide(line, std::ssize(down_));
  const bool continues = column > 0 && across_[column].first >= axis(2).dilation;
  return {slice, down_[row], across_[column], continues};
}

int64_t Tiling::points() const {
  const auto along = [&](size_t index, const std::vector<Span>& spans) {
    return side(index, 5) * std::ssize(spans) +
           (taps_[index] == 3 ? std::ranges::count(spans, false, &Span::is_short) : 0);
  };
  return slices_ * along(1, down_) * along(2, across_);
}

int64_t Tiling::tap_number(const Fold& fold, int64_t tap) const {
  const int64_t row = fold.top + tap / side(2, 3) * axis(1).stride;
  const int64_t column = fold.left + tap % side(2, 3) * axis(2).stride;
  if (row >= axis(1).taps || column >= axis(2).taps) return -1;
  return geometry_.tap_number(axis(0).window_tap(fold.depth), axis(1).window_tap(row),
                              axis(2).window_tap(column));
}

int64_t Tiling::pixel_of(const Tile& tile, int64_t row) const {
  const AxisGeometry &down = axis(1), &across = axis(2);
  const int64_t line = down.first + (tile.down.first + row * down.dilation) * down.step;
  return (tile.slice * geometry_.result[1] + line) * geometry_.result[2] + across.first +
         tile.across.first * across.step;
}

TileRows::TileRows(const Tiling& tiling, Range tiles) : points_across_(tiling.side(2, 6)) {
  for (int64_t i = tiles.first; i < tiles.end(); ++i) ++starts_[kind_of(tiling.tile(i)) + 1];
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  next_ = starts_;
}

Range TileRows::of_plane(int plane) const {
  const bool needs_height = plane / points_across_ == 5, needs_width = plane % points_across_ == 5;
  const int64_t first = starts_[needs_height ? Whole : Low];
  const int64_t end = needs_width    ? starts_[Narrow]
                      : needs_height ? starts_[Small]
                                     : starts_.back();
  return {first, end - first};
}

}  // namespace onnxgrad::cpu
