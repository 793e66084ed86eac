// Winograd's input transforms: finds each tile's pixels, with padding and type conversion, and
// passes them to the vector code in cpu/simd/winograd.cpp.
#include "cpu/conv/winograd.hpp"

#include "core/convert.hpp"
#include "core/thread_pool.hpp"

namespace onnxgrad::cpu {

using ir::View;

Winograd::Winograd(const KernelSpec& spec)
    : simd_(spec.simd),
      launch_(spec.launch),
      workers_(spec.workers),
      tiling_(launch_),
      transforms_(simd_.winograd[tiling_.planes() == kMostPlanes ? 1 : 0]),
      planes_(tiling_.planes()),
      fold_taps_(tiling_.area(3)),
      tiles_{0, tiling_.count()},
      channels_(launch_.inputs[0].shape.back()),
      filters_(launch_.product.shape.back()),
      depth_(tiling_.folds() * channels_),
      converted_(worker_bytes, (planes_ + 1) * simd_.padded(std::max(channels_, filters_))) {}

bool Winograd::find_pixels(const Frame& frame, int worker, const View& image, const Tile& place,
                           int side, Range channels, const void** pixels) const {
  const int64_t spacing = image.shape.back(), pitch = simd_.padded(channels.count);
  const int64_t height = image.shape.size() > 3 ? image.shape.end()[-3] : 1,
                width = image.shape.end()[-2];
  const int area = tiling_.area(side), line = tiling_.side(2, side);
  const int64_t down = tiling_.axis(1).dilation * stride_in(image, 1);
  const int64_t across = tiling_.axis(2).dilation * stride_in(image, 2);
  const auto inside = [](Span span, int64_t step, int64_t size) {
    const AxisGeometry taps{
        .source_size = size, .dilation = step, .origin = span.first, .taps = span.count};
    return taps.inside(0);
  };
  const Range rows = place.slice >= 0 ? inside(place.down, down, height) : Range{0, 0};
  const Range columns = inside(place.across, across, width);
  const bool is_bf16 = image.dtype == DType::BFloat16;
  const bool in_place = (image.dtype == DType::Float32 || is_bf16) && pitch == channels.count;
  float* const converted = converted_.in(frame.scratch_of(worker));
  if (pitch != channels.count) std::fill_n(converted, area * pitch, 0.0F);
  if (rows.count * columns.count < area) {
    float* const zeros = converted + area * pitch;
    std::fill_n(zeros, pitch, 0.0F);
    std::fill_n(pixels, area, zeros);
  }
  for (int64_t row = rows.first; row < rows.end() && columns.count > 0; ++row) {
    const int64_t pixel = (place.slice * height + place.down.first + row * down) * width +
                          place.across.first + columns.first * across;
    const void* start =
        advance(frame.at(image), pixel * spacing + channels.first, size_of(image.dtype));
    float* const copy = converted + row * line * pitch;
    if (!in_place) {
      simd_.load_block(image.dtype, start, {columns.count, channels.count, across * spacing, 1},
                       copy, pitch);
    }
    for (int64_t i = 0; i < columns.count; ++i) {
      pixels[row * line + columns.first + i] =
          in_place ? advance(start, i * across * spacing, is_bf16 ? 2 : 4) : copy + i * pitch;
    }
  }
  return in_place && is_bf16;
}

void Winograd::transform_image(const Frame& frame, int worker, const Tile& tile, Range folds,
                               float* row, int64_t stride) const {
  const AxisGeometry &slices = tiling_.axis(0), &down = tiling_.axis(1), &across = tiling_.axis(2);
  std::array<const void*, kMostPlanes> pixels;
  const auto [sample, slice] = divide(tile.slice, slices.count);
  for (int64_t i = 0; i < folds.count; ++i) {
    const Fold fold = tiling_.fold(folds.first + i);
    const int64_t depth = slices.source(slice, fold.depth);
    const bool is_inside = depth >= 0 && depth < slices.source_size;
    // A fold at the window's edge is padded with zero taps. Pixels that only those would read are
    // replaced by zeros, so that a NaN there does not spread.
    const auto seen = [](const AxisGeometry& axis, Span span, int64_t tap) {
      const int64_t taps =
          axis.stride == 1 ? axis.taps - tap : ceil_div(axis.taps - tap, axis.stride);
      return Span{axis.source(span.first, tap), span.count + std::min<int64_t>(taps, 3) - 1};
    };
    const bool are_bf16 =
        find_pixels(frame, worker, launch_.inputs[0],
                    {is_inside ? sample * slices.source_size + depth : -1,
                     seen(down, tile.down, fold.top), seen(across, tile.across, fold.left), false},
                    6, {0, channels_}, pixels.data());
    transforms_.from_image(pixels.data(), are_bf16, channels_, row + i * channels_, stride);
  }
}

void Winograd::transform_image(const Frame& frame, int worker, Range tiles, TileRows rows,
                               Range folds, const Planes& planes, float* first_row) const {
  for (int64_t i = tiles.first; i < tiles.end(); ++i) {
    const Tile tile = tiling_.tile(i);
    transform_image(frame, worker, tile, folds, first_row + rows.next(tile) * planes.pitch,
                    planes.stride);
  }
}

void Winograd::transform_gradient(const Frame& frame, int worker, Range tiles, TileRows rows,
                                  Range channels, const Planes& planes, float* first_row) const {
  std::array<const void*, 16> pixels;
  for (int64_t i = tiles.first; i < tiles.end(); ++i) {
    const Tile tile = tiling_.tile(i);
    const bool are_bf16 =
        find_pixels(frame, worker, launch_.inputs[1], tile, 4, channels, pixels.data());
    transforms_.from_gradient(pixels.data(), are_bf16, channels.count,
                              first_row + rows.next(tile) * planes.pitch, planes.stride);
  }
}

Range Winograd::elements_under(const View& image, Range tiles) const {
  if (tiles.count == 0 || tiling_.axis(1).dilation > 1 || image.shape.size() > 4) return {0, 0};
  const Tile first = tiling_.tile(tiles.first), last = tiling_.tile(tiles.end() - 1);
  const int64_t height = image.shape.size() > 3 ? image.shape[1] : 1, width = image.shape.end()[-2];
  const int64_t down = stride_in(image, 1), across = stride_in(image, 2);
  const auto line_of = [&](const Tile& tile, int64_t row) {
    return (tile.slice * height + std::min((tile.down.first + row) * down, height)) * width;
  };
  const bool takes_lines = tiling_.side(1, 4) > 1;
  const int64_t start = takes_lines ? line_of(first, first.continues ? 4 : 0)
                                    : line_of(first, 0) + first.across.first * across;
  const int64_t end =
      takes_lines ? line_of(last, 5) : line_of(last, 0) + (last.across.first + 5) * across;
  return {start * image.shape.back(), std::max<int64_t>(end - start, 0) * image.shape.back()};
}

void Winograd::prefetch(const Frame& frame, const View& image, Range elements, int plane,
                        Prefetcher& prefetcher) const {
  const Range own = elements.piece(plane, ceil_div(elements.count, planes_));
  const auto size = static_cast<int64_t>(size_of(image.dtype));
  prefetcher.add(frame.at(image) + own.first * size, own.count * size);
}

std::vector<int64_t> Winograd::rows_in_blocks(int64_t block_tiles) const {
  std::vector<int64_t> found;
  for (int64_t block = 0; block * block_tiles < tiles_.count; ++block) {
    const Range tiles = tiles_.piece(block, block_tiles);
    TileRows rows(tiling_, tiles);
    for (int64_t i = tiles.first; i < tiles.end(); ++i)
      found.push_back(tiles.first + rows.next(tiling_.tile(i)));
  }
  return found;
}

void Winograd::transform_whole_image(const Frame& frame, std::span<const int64_t> rows,
                                     const Planes& planes) const {
  parallel_for(ceil_div(tiles_.count, 4), workers_, [&](int64_t task, int worker) {
    const Range tiles = tiles_.piece(task, 4);
    for (int64_t i = tiles.first; i < tiles.end(); ++i) {
      transform_image(frame, worker, tiling_.tile(i), {0, tiling_.folds()},
                      planes.place.in(frame.shared_scratch) + rows[i] * planes.pitch,
                      planes.stride);
    }
  });
}

}  // namespace onnxgrad::cpu
