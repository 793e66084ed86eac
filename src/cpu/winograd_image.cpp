// Winograd's forward pass. With the weights flipped and transposed, it is the data gradient too.
#include "core/convert.hpp"
#include "cpu/multiplier.hpp"
#include "cpu/thread_pool.hpp"
#include "cpu/winograd.hpp"

namespace onnxgrad::cpu {
namespace {

constexpr int64_t kWeightRows = 16;  // Of a panel, transformed together.
constexpr int64_t kRunTiles = 4;     // Neighbours whose results are written together.

/// Both ways to cut up the work end with a block of tiles in `sums_`.
class WinogradImage : public Winograd {
 protected:
  WinogradImage(const Setting& setting, int64_t block_tiles)
      : Winograd(setting, setting.step.product),
        width_(std::min(simd_.panel_columns, simd_.padded(filters_))),
        block_tiles_(block_tiles),
        part_tiles_(round_up(ceil_div(tiles_.count, 64), block_tiles)),
        parts_(ceil_div(tiles_.count, part_tiles_)),
        sink_(setting, *this, parts_),
        taps_(worker_bytes, 9 * kWeightRows * width_),
        pixels_(worker_bytes, 16 * kRunTiles * simd_.padded(filters_) + kMostLanes) {}

  /// One tap's weights, as [channels, filters].
  Matrix weights_at(const Frame& frame, int64_t tap, Range channels, Range filters) const {
    const ir::View& weight = step_.inputs[1];
    const bool flips = step_.op == ir::Op::ConvDataGrad;
    const Block block{channels.count, filters.count, flips ? 1 : filters_, flips ? channels_ : 1};
    const int64_t offset = (flips ? 8 - tap : tap) * channels_ * filters_ +
                           channels.first * block.row_stride + filters.first * block.column_stride;
    return {weight.dtype, advance(frame.at(weight), offset, size_of(weight.dtype)), block};
  }

  /// Of at most one panel of filters.
  void transform_weights(const Frame& frame, int worker, Range channels, Range filters,
                         float* planes) const {
    float* const taps = taps_.in(frame.scratch_of(worker));
    if (filters.count < width_) std::fill_n(taps, 9 * kWeightRows * width_, 0.0F);
    std::array<const float*, 9> sources;
    for (int64_t index = 0; index * kWeightRows < channels.count; ++index) {
      const Range rows = channels.piece(index, kWeightRows);
      for (int64_t tap = 0; tap < 9; ++tap) {
        const Matrix matrix = weights_at(frame, tap, rows, filters);
        float* const copy = taps + tap * kWeightRows * width_;
        simd_.load_block(matrix.dtype, matrix.data, matrix.block, copy, width_);
        simd_.round_run(copy, rows.count * width_, step_.inputs[1].rounding);
        sources[tap] = copy;
      }
      simd_.winograd.from_weight(sources.data(), rows.count * width_,
                                 planes + index * kWeightRows * width_, weights_.stride);
    }
  }

  void write_tiles(const Frame& frame, int worker, int64_t part, Range tiles, Range filters) const {
    const float* const sums = sums_.place.in(frame.scratch_of(worker));
    float* const buffer = pixels_.in(frame.scratch_of(worker));
    const int64_t height = step_.product.shape[1], width = step_.product.shape[2];
    const int64_t pitch = simd_.padded(filters.count), line = 4 * kRunTiles * pitch;
    std::array<float*, 16> pixels;
    for (int64_t done = 0, count = 0; done < tiles.count; done += count) {
      const Tile tile = tile_at(tiles.first + done);
      count = std::min({kRunTiles, tiles.count - done, across_ - tile.left / 4});
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t at = 0; at < 16; ++at)
          pixels[at] = buffer + at / 4 * line + (4 * i + at % 4) * pitch;
        simd_.winograd.to_result(sums + (done + i) * sums_.pitch, sums_.stride, filters.count,
                                 pixels.data());
      }
      for (int64_t row = 0; row < std::min<int64_t>(height - tile.top, 4); ++row) {
        const int64_t pixel = (tile.sample * height + tile.top + row) * width + tile.left;
        sink_.take(frame, worker, part,
                   {pixel * filters_ + filters.first, filters.count,
                    std::min(width - tile.left, 4 * count), filters_},
                   buffer + row * line, pitch);
      }
    }
  }

  int64_t width_, block_tiles_, part_tiles_, parts_;
  Interpreter sink_;
  Planes weights_, sums_;

 private:
  Scratch<float> taps_, pixels_;
};

/// All weights are transformed first. A plane's sums take the place of the plane before.
class ByTiles : public WinogradImage {
 public:
  /// Large weights come from memory for each block, which must have work enough to hide that.
  explicit ByTiles(const Setting& setting)
      : WinogradImage(setting, setting.step.inputs[1].size() > 9 * 128 * 128 ? 48 : 24) {
    weights_ = {shared_bytes, ceil_div(filters_, width_) * channels_, width_};
    sums_ = {worker_bytes, block_tiles_, simd_.padded(std::max(channels_, filters_)) + kMostLanes,
             kPlanes + 1};
  }

  void run(const Frame& frame) override {
    sink_.begin(frame);
    const int64_t blocks = ceil_div(channels_, kWeightRows);
    parallel_for(ceil_div(filters_, width_) * blocks, workers_, [&](int64_t task, int worker) {
      const Range channels = Range{0, channels_}.piece(task % blocks, kWeightRows);
      const Range filters = Range{0, filters_}.piece(task / blocks, width_);
      transform_weights(frame, worker, channels, filters,
                        weights_.place.in(frame.shared_scratch) + filters.first * channels_ +
                            channels.first * width_);
    });
    parallel_for(parts_, workers_, [&](int64_t part, int worker) {
      float* const sums = sums_.place.in(frame.scratch_of(worker));
      const Range own = tiles_.piece(part, part_tiles_);
      for (int64_t block = 0; block * block_tiles_ < own.count; ++block) {
        const Range tiles = own.piece(block, block_tiles_);
        transform_image(frame, worker, tiles, sums_, sums + sums_.stride);
        multiply(frame, sums, tiles);
        write_tiles(frame, worker, part, tiles, {0, filters_});
      }
    });
    sink_.finish(frame);
  }

 private:
  /// What the expression needs for one of `tiles`, if it is the turn of one.
  void announce_result(const Frame& frame, Range tiles, int plane, Ahead& ahead) const {
    const int64_t index = plane - std::max<int64_t>(kPlanes - tiles.count, 0);
    if (index < 0) return;
    const Tile tile = tile_at(tiles.first + index);
    const int64_t height = step_.product.shape[1], width = step_.product.shape[2];
    const int64_t pixel = (tile.sample * height + tile.top) * width + tile.left;
    sink_.announce(frame, {pixel * filters_, 4 * filters_, 4, width * filters_}, ahead);
  }

  void multiply(const Frame& frame, float* sums, Range tiles) const {
    const Range next =
        lines_under(step_.inputs[0], tiles_.piece(tiles.first / block_tiles_ + 1, block_tiles_));
    const float* const weights = weights_.place.in(frame.shared_scratch);
    for (int plane = 0; plane < kPlanes; ++plane) {
      for (int64_t column = 0; column < filters_; column += width_) {
        Ahead ahead;
        if (column == 0) announce(frame, step_.inputs[0], next, plane, ahead);
        if (column + width_ >= filters_) announce_result(frame, tiles, plane, ahead);
        weights_.announce(weights + column * channels_, (plane + 1) % kPlanes, channels_, width_,
                          ahead);
        simd_.multiply({tiles.count, std::min(filters_ - column, width_), channels_,
                        sums + (plane + 1) * sums_.stride, sums_.pitch, 1,
                        weights + plane * weights_.stride + column * channels_, width_,
                        sums + plane * sums_.stride + column, sums_.pitch, false, &ahead});
      }
    }
  }
};

/// A task transforms its weights some channels at a time, and multiplies them at once.
class ByFilters : public WinogradImage {
 public:
  explicit ByFilters(const Setting& setting)
      : WinogradImage(setting, 64),
        task_filters_(round_up(32, width_)),
        image_(shared_bytes, tiles_.count, simd_.padded(channels_) + kMostLanes) {
    weights_ = {worker_bytes, task_filters_ / width_ * kDepth, width_};
    sums_ = {worker_bytes, block_tiles_, task_filters_};
  }

  void run(const Frame& frame) override {
    sink_.begin(frame);
    transform_whole_image(frame, image_);
    parallel_for(ceil_div(filters_, task_filters_) * parts_, workers_,
                 [&](int64_t task, int worker) {
                   const Range filters = Range{0, filters_}.piece(task / parts_, task_filters_);
                   const Range own = tiles_.piece(task % parts_, part_tiles_);
                   for (int64_t block = 0; block * block_tiles_ < own.count; ++block) {
                     const Range tiles = own.piece(block, block_tiles_);
                     for (int64_t slab = 0; slab * kDepth < channels_; ++slab)
                       multiply(frame, worker, tiles, slab, filters);
                     write_tiles(frame, worker, task % parts_, tiles, filters);
                   }
                 });
    sink_.finish(frame);
  }

 private:
  static constexpr int64_t kDepth = 128;

  void multiply(const Frame& frame, int worker, Range tiles, int64_t slab, Range filters) const {
    const Range channels = Range{0, channels_}.piece(slab, kDepth);
    const Range next = Range{0, channels_}.piece(slab + 1, kDepth);
    float* const weights = weights_.place.in(frame.scratch_of(worker));
    float* const sums = sums_.place.in(frame.scratch_of(worker));
    const float* const image =
        image_.place.in(frame.shared_scratch) + tiles.first * image_.pitch + channels.first;
    for (int64_t column = 0; column < filters.count; column += width_) {
      transform_weights(frame, worker, channels, filters.piece(column / width_, width_),
                        weights + column * kDepth);
    }
    for (int plane = 0; plane < kPlanes; ++plane) {
      Ahead ahead;
      if (plane + 1 < kPlanes)
        image_.announce(image, plane + 1, tiles.count, channels.count, ahead);
      weights_at(frame, plane / 4, next.piece(plane % 4, kDepth / 4), filters).announce(ahead);
      for (int64_t column = 0; column < filters.count; column += width_) {
        simd_.multiply({tiles.count, std::min(filters.count - column, width_), channels.count,
                        image + plane * image_.stride, image_.pitch, 1,
                        weights + plane * weights_.stride + column * kDepth, width_,
                        sums + plane * sums_.stride + column, sums_.pitch, slab > 0,
                        column == 0 ? &ahead : nullptr});
      }
    }
  }

  int64_t task_filters_;
  Planes image_;
};

}  // namespace

std::unique_ptr<Kernel> winograd_kernel(const Setting& setting) {
  if (has_many_tiles(setting.step.product)) return std::make_unique<ByTiles>(setting);
  return std::make_unique<ByFilters>(setting);
}

}  // namespace onnxgrad::cpu
