// Choosing Winograd's convolution, and moving tiles into planes.
#include "cpu/winograd.hpp"

#include "core/convert.hpp"
#include "cpu/multiplier.hpp"
#include "cpu/thread_pool.hpp"

namespace onnxgrad::cpu {

using ir::Op;
using ir::View;

bool suits_winograd(const Setting& setting) {
  const ir::Step& step = setting.step;
  // Its planes need float32, and AMX multiplies bfloat16 far more than four times as fast.
  if (setting.simd.amx.multiply != nullptr && is_narrow_product(step)) return false;
  const auto& window = std::get<ir::Window>(step.attributes);
  const std::vector<int64_t> ones{1, 1};
  if (window.direct || window.groups != 1 || window.kernel != std::vector<int64_t>{3, 3} ||
      window.strides != ones || window.dilations != ones) {
    return false;
  }
  const Shape& result = (step.op == Op::ConvWeightGrad ? step.inputs[1] : step.product).shape;
  const int64_t channels = step.inputs[0].shape[3];
  const auto pairs = static_cast<double>(channels * result[3]);
  const auto tiles = static_cast<double>(ceil_div(result[1], 4) * ceil_div(result[2], 4));
  // In multiplications for one sample. A transform costs about 12 for each element of a plane.
  const double transforms = 12 * (tiles * static_cast<double>(channels + result[3]) +
                                  pairs / static_cast<double>(result[0]));
  return kPlanes * (tiles * pairs + transforms) <
         9 * pairs * static_cast<double>(result[1] * result[2]);
}

bool has_many_tiles(const View& result) {
  const Shape& shape = result.shape;
  return shape[0] * ceil_div(shape[1], 4) * ceil_div(shape[2], 4) >= shape[3];
}

Winograd::Winograd(const Setting& setting, const View& result)
    : simd_(setting.simd),
      step_(setting.step),
      workers_(setting.workers),
      down_(ceil_div(result.shape[1], 4)),
      across_(ceil_div(result.shape[2], 4)),
      tiles_{0, result.shape[0] * down_ * across_},
      channels_(step_.inputs[0].shape[3]),
      filters_(result.shape[3]),
      converted_(worker_bytes, (kPlanes + 1) * simd_.padded(std::max(channels_, filters_))) {
  const std::vector<int64_t>& pads = std::get<ir::Window>(step_.attributes).pads;
  for (const int axis : {0, 1}) {
    pads_[axis] = step_.op == Op::ConvDataGrad ? 2 - pads[axis] : pads[axis];
  }
}

void Winograd::find_pixels(const Frame& frame, int worker, const View& image, Tile corner, int side,
                           Range channels, const float** pixels) const {
  const int64_t height = image.shape[1], width = image.shape[2], spacing = image.shape[3];
  const int64_t pitch = simd_.padded(channels.count);
  const bool in_place = image.dtype == DType::Float32 && pitch == channels.count;
  float* const converted = converted_.in(frame.scratch_of(worker));
  const int64_t first = std::clamp<int64_t>(-corner.left, 0, side);
  const int64_t end = std::clamp<int64_t>(width - corner.left, first, side);
  if (pitch != channels.count) std::fill_n(converted, side * side * pitch, 0.0F);
  float* const zeros = converted + side * side * pitch;
  if (end - first < side || corner.top < 0 || corner.top + side > height) {
    std::fill_n(zeros, pitch, 0.0F);
    std::fill_n(pixels, side * side, zeros);
  }
  for (int64_t row = std::max<int64_t>(-corner.top, 0);
       row < std::min<int64_t>(height - corner.top, side) && first < end; ++row) {
    const int64_t pixel = (corner.sample * height + corner.top + row) * width + corner.left + first;
    const void* start =
        advance(frame.at(image), pixel * spacing + channels.first, size_of(image.dtype));
    float* const copy = converted + row * side * pitch;
    if (!in_place) {
      simd_.load_block(image.dtype, start, {end - first, channels.count, spacing, 1}, copy, pitch);
    }
    for (int64_t i = 0; i < end - first; ++i) {
      pixels[row * side + first + i] =
          in_place ? static_cast<const float*>(start) + i * spacing : copy + i * pitch;
    }
  }
}

void Winograd::transform_image(const Frame& frame, int worker, Range tiles, const Planes& planes,
                               float* first_row) const {
  std::array<const float*, kPlanes> pixels;
  for (int64_t i = 0; i < tiles.count; ++i) {
    const Tile tile = tile_at(tiles.first + i);
    find_pixels(frame, worker, step_.inputs[0],
                {tile.sample, tile.top - pads_[0], tile.left - pads_[1]}, 6, {0, channels_},
                pixels.data());
    simd_.winograd.from_image(pixels.data(), channels_, first_row + i * planes.pitch,
                              planes.stride);
  }
}

void Winograd::transform_gradient(const Frame& frame, int worker, Range tiles, Range channels,
                                  const Planes& planes, float* first_row) const {
  std::array<const float*, 16> pixels;
  for (int64_t i = 0; i < tiles.count; ++i) {
    find_pixels(frame, worker, step_.inputs[1], tile_at(tiles.first + i), 4, channels,
                pixels.data());
    simd_.winograd.from_gradient(pixels.data(), channels.count, first_row + i * planes.pitch,
                                 planes.stride);
  }
}

Range Winograd::lines_under(const View& image, Range tiles) const {
  if (tiles.count == 0) return {0, 0};
  const Tile first = tile_at(tiles.first), last = tile_at(tiles.end() - 1);
  const int64_t height = image.shape[1], line = image.shape[2] * image.shape[3];
  const int64_t top = first.sample * height + first.top + (first.left > 0 ? 4 : 0);
  return {top * line,
          std::max<int64_t>(last.sample * height + std::min(last.top + 5, height) - top, 0) * line};
}

void Winograd::announce(const Frame& frame, const View& image, Range elements, int plane,
                        Ahead& ahead) {
  const Range own = elements.piece(plane, ceil_div(elements.count, kPlanes));
  const auto size = static_cast<int64_t>(size_of(image.dtype));
  ahead.add(frame.at(image) + own.first * size, own.count * size);
}

void Winograd::transform_whole_image(const Frame& frame, const Planes& planes) const {
  parallel_for(ceil_div(tiles_.count, 4), workers_, [&](int64_t task, int worker) {
    const Range tiles = tiles_.piece(task, 4);
    transform_image(frame, worker, tiles, planes,
                    planes.place.in(frame.shared_scratch) + tiles.first * planes.pitch);
  });
}

}  // namespace onnxgrad::cpu
