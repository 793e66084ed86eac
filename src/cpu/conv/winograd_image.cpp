// Winograd's forward pass. With the weights flipped and transposed, it is the data gradient too.
#include "core/convert.hpp"
#include "core/thread_pool.hpp"
#include "cpu/conv/winograd.hpp"
#include "cpu/gemm/microkernel.hpp"

namespace onnxgrad::cpu {
namespace {

constexpr int64_t kWeightRows = 16;  // Rows of a weight panel that are transformed together.
constexpr int64_t kRunPixels = 64;   // Pixels of adjacent tiles that go to the epilogue together.

/// What ByTiles and ByFilters share: the weight transform, and the output transform of a block of
/// tiles, whose GEMM results both leave in `sums_`.
class WinogradImage : public Winograd {
 public:
  void run(const Frame& frame) final {
    epilogue_.begin(frame);
    for (int64_t phase = 0; phase < tiling_.phases(); ++phase) {
      tiling_.choose_phase(phase);
      run_phase(frame);
    }
    epilogue_.finish(frame);
  }

 protected:
  WinogradImage(const KernelSpec& spec, int64_t block_tiles)
      : Winograd(spec),
        width_(std::min(simd_.panel_columns, simd_.padded(filters_))),
        block_tiles_(block_tiles),
        part_tiles_(round_up(ceil_div(tiles_.count, 64), block_tiles)),
        parts_(ceil_div(tiles_.count, part_tiles_)),
        epilogue_(spec, *this, parts_),
        taps_(worker_bytes, fold_taps_ * kWeightRows * width_),
        pixels_(worker_bytes, kRunPixels * simd_.padded(filters_) + kMostLanes) {}

  virtual void run_phase(const Frame& frame) const = 0;

  /// The weights [channels, filters] of tap `tap`, for the rows `depth` of K, cut short at the end
  /// of the fold in which those start. `data` is null if the tap lies beyond the window.
  Matrix weights_at(const Frame& frame, int64_t tap, Range depth, Range filters) const {
    const ir::View& weight = launch_.inputs[1];
    const bool turns = launch_.op == ir::Op::ConvDataGrad;
    const int64_t number = tiling_.tap_number(tiling_.fold(depth.first / channels_), tap);
    const int64_t first = depth.first % channels_;
    const Block block{std::min(depth.count, channels_ - first), filters.count, turns ? 1 : filters_,
                      turns ? channels_ : 1};
    const int64_t offset = number * channels_ * filters_ + first * block.row_stride +
                           filters.first * block.column_stride;
    return {weight.dtype,
            number >= 0 ? advance(frame.at(weight), offset, size_of(weight.dtype)) : nullptr,
            block};
  }

  /// Transforms the weights [depth, filters] into `planes`. `filters` spans at most one panel.
  void transform_weights(const Frame& frame, int worker, Range depth, Range filters,
                         float* planes) const {
    float* const taps = taps_.in(frame.scratch_of(worker));
    if (filters.count < width_) std::fill_n(taps, fold_taps_ * kWeightRows * width_, 0.0F);
    std::array<const void*, 9> sources;
    for (int64_t done = 0, rows = 0; done < depth.count; done += rows) {
      const Range next{depth.first + done, std::min(depth.count - done, kWeightRows)};
      for (int64_t tap = 0; tap < fold_taps_; ++tap) {
        const Matrix matrix = weights_at(frame, tap, next, filters);
        float* const copy = taps + tap * kWeightRows * width_;
        rows = matrix.block.rows;
        sources[tap] = copy;
        if (matrix.data == nullptr) {
          std::fill_n(copy, rows * width_, 0.0F);
          continue;
        }
        simd_.load_block(matrix.dtype, matrix.data, matrix.block, copy, width_);
        simd_.round_run(copy, rows * width_, launch_.inputs[1].rounding);
      }
      transforms_.from_weight(sources.data(), false, rows * width_, planes + done * width_,
                              weights_.stride);
    }
  }

  /// Transforms `sums_` back to pixels and runs the epilogue on them, several adjacent tiles at a
  /// time.
  void write_tiles(const Frame& frame, int worker, int64_t part, Range tiles, TileRows rows,
                   Range filters) const {
    const float* const sums = sums_.place.in(frame.scratch_of(worker));
    float* const buffer = pixels_.in(frame.scratch_of(worker));
    const int64_t pitch = simd_.padded(filters.count),
                  line = kRunPixels / tiling_.side(1, 4) * pitch;
    const int run_tiles = kRunPixels / tiling_.area(4);
    std::array<float*, 16> pixels;
    for (int64_t index = tiles.first; index < tiles.end();) {
      const Tile first = tiling_.tile(index);
      int64_t width = 0;
      for (const int64_t end = std::min(index + run_tiles, tiles.end()); index < end; ++index) {
        const Tile tile = tiling_.tile(index);
        if (width > 0 && !tile.continues) break;
        for (int row = 0, at = 0; row < tiling_.side(1, 4); ++row) {
          for (int column = 0; column < tiling_.side(2, 4); ++column)
            pixels[at++] = buffer + row * line + (width + column) * pitch;
        }
        transforms_.to_result(sums + rows.next(tile) * sums_.pitch, sums_.stride, filters.count,
                              pixels.data());
        width += tile.across.count;
      }
      // A later phase may have one position less.
      width = std::min(width, tiling_.axis(2).count - first.across.first);
      const int64_t height = std::min(first.down.count, tiling_.axis(1).count - first.down.first);
      for (int64_t row = 0; row < height && width > 0; ++row) {
        epilogue_.take(frame, worker, part,
                       {tiling_.pixel_of(first, row) * filters_ + filters.first, filters.count,
                        width, tiling_.spacing() * filters_},
                       buffer + row * line, pitch);
      }
    }
  }

  // Filters per panel of B, tiles per block (the GEMMs' M), tiles per task, and such tasks in all.
  int64_t width_, block_tiles_, part_tiles_, parts_;
  ExpressionRunner epilogue_;
  Planes weights_, sums_;

 private:
  Scratch<float> taps_, pixels_;
};

/// For many tiles. All weights are transformed first, and then a task takes some tiles and all
/// filters. The image and the sums share one buffer: plane p of the image is in slot p + 1, and its
/// GEMM writes to slot p, whose image plane is no longer needed.
class ByTiles : public WinogradImage {
 public:
  /// Large weights are read from memory again for each block of tiles, so blocks are made larger to
  /// hide that.
  explicit ByTiles(const KernelSpec& spec)
      : WinogradImage(spec, spec.launch.inputs[1].size() > 9 * 128 * 128 ? 48 : 24) {
    weights_ = {shared_bytes, ceil_div(filters_, width_) * depth_, width_, planes_};
    sums_ = {worker_bytes, block_tiles_, simd_.padded(std::max(depth_, filters_)) + kMostLanes,
             planes_ + 1};
  }

 private:
  void run_phase(const Frame& frame) const override {
    const int64_t blocks = ceil_div(depth_, kWeightRows);
    parallel_for(ceil_div(filters_, width_) * blocks, workers_, [&](int64_t task, int worker) {
      const Range depth = Range{0, depth_}.piece(task % blocks, kWeightRows);
      const Range filters = Range{0, filters_}.piece(task / blocks, width_);
      transform_weights(
          frame, worker, depth, filters,
          weights_.place.in(frame.shared_scratch) + filters.first * depth_ + depth.first * width_);
    });
    parallel_for(parts_, workers_, [&](int64_t part, int worker) {
      float* const sums = sums_.place.in(frame.scratch_of(worker));
      const Range own = tiles_.piece(part, part_tiles_);
      for (int64_t block = 0; block * block_tiles_ < own.count; ++block) {
        const Range tiles = own.piece(block, block_tiles_);
        const TileRows rows(tiling_, tiles);
        transform_image(frame, worker, tiles, rows, {0, tiling_.folds()}, sums_,
                        sums + sums_.stride);
        multiply(frame, sums, tiles, rows);
        write_tiles(frame, worker, part, tiles, rows, {0, filters_});
      }
    });
  }

  /// Queues what the epilogue will need for some of `tiles`. The tiles are spread over the last
  /// planes' GEMMs, so an early plane may queue nothing.
  void prefetch_result(Range tiles, int plane, Prefetcher& prefetcher) const {
    const int64_t index = plane - std::max<int64_t>(planes_ - tiles.count, 0);
    if (index < 0 || tiling_.spacing() > 1) return;
    const Range some = tiles.piece(index, std::max<int64_t>(tiles.count / planes_, 1));
    const Tile tile = tiling_.tile(some.first);
    const int64_t first = tiling_.pixel_of(tile, 0);
    epilogue_.prefetch({first * filters_, some.count * tile.across.count * filters_,
                        tile.down.count, (tiling_.pixel_of(tile, 1) - first) * filters_},
                       prefetcher);
  }

  void multiply(const Frame& frame, float* sums, Range tiles, const TileRows& rows) const {
    const Range next = elements_under(launch_.inputs[0],
                                      tiles_.piece(tiles.first / block_tiles_ + 1, block_tiles_));
    const float* const weights = weights_.place.in(frame.shared_scratch);
    for (int plane = 0; plane < planes_; ++plane) {
      const Range used = rows.of_plane(plane);
      float* const results = sums + plane * sums_.stride + used.first * sums_.pitch;
      for (int64_t column = 0; column < filters_; column += width_) {
        Prefetcher prefetcher;
        if (column == 0) prefetch(frame, launch_.inputs[0], next, plane, prefetcher);
        if (column + width_ >= filters_) prefetch_result(tiles, plane, prefetcher);
        weights_.prefetch(weights + column * depth_, tiling_.after(plane), depth_, width_,
                          prefetcher);
        simd_.multiply({used.count, std::min(filters_ - column, width_),
                        tiling_.is_used(plane) ? depth_ : 0, results + sums_.stride, sums_.pitch, 1,
                        weights + plane * weights_.stride + column * depth_, width_,
                        results + column, sums_.pitch, false, &prefetcher});
      }
    }
  }
};

/// For few tiles. The whole image is transformed first, and then a task takes some filters. It
/// transforms their weights one KC block at a time, and multiplies by each block right away.
class ByFilters : public WinogradImage {
 public:
  explicit ByFilters(const KernelSpec& spec)
      : WinogradImage(spec, 64),
        task_filters_(round_up(32, width_)),
        rows_(rows_in_blocks(block_tiles_)),
        image_(shared_bytes, tiles_.count, simd_.padded(depth_) + kMostLanes, planes_) {
    weights_ = {worker_bytes, task_filters_ / width_ * kDepth, width_, planes_};
    sums_ = {worker_bytes, block_tiles_, task_filters_, planes_};
  }

 private:
  void run_phase(const Frame& frame) const override {
    transform_whole_image(frame, rows_, image_);
    parallel_for(ceil_div(filters_, task_filters_) * parts_, workers_,
                 [&](int64_t task, int worker) {
                   const Range filters = Range{0, filters_}.piece(task / parts_, task_filters_);
                   const Range own = tiles_.piece(task % parts_, part_tiles_);
                   for (int64_t block = 0; block * block_tiles_ < own.count; ++block) {
                     const Range tiles = own.piece(block, block_tiles_);
                     const TileRows rows(tiling_, tiles);
                     for (int64_t kc_block = 0; kc_block * kDepth < depth_; ++kc_block)
                       multiply(frame, worker, tiles, rows, kc_block, filters);
                     write_tiles(frame, worker, task % parts_, tiles, rows, filters);
                   }
                 });
  }

  void multiply(const Frame& frame, int worker, Range tiles, const TileRows& rows, int64_t kc_block,
                Range filters) const {
    const Range channels = Range{0, depth_}.piece(kc_block, kDepth);
    const Range next = Range{0, depth_}.piece(kc_block + 1, kDepth);
    float* const weights = weights_.place.in(frame.scratch_of(worker));
    float* const sums = sums_.place.in(frame.scratch_of(worker));
    const float* const image =
        image_.place.in(frame.shared_scratch) + tiles.first * image_.pitch + channels.first;
    for (int64_t column = 0; column < filters.count; column += width_) {
      transform_weights(frame, worker, channels, filters.piece(column / width_, width_),
                        weights + column * kDepth);
    }
    for (int plane = 0; plane < planes_; ++plane) {
      Prefetcher prefetcher;
      if (const int coming = tiling_.after(plane); coming > 0)
        image_.prefetch(image, coming, tiles.count, channels.count, prefetcher);
      const int turns = planes_ / fold_taps_;
      if (const Range some = next.piece(plane % turns, kDepth / turns); some.count > 0) {
        const Matrix coming = weights_at(frame, plane / turns, some, filters);
        if (coming.data != nullptr) coming.prefetch(prefetcher);
      }
      const Range used = rows.of_plane(plane);
      for (int64_t column = 0; column < filters.count; column += width_) {
        simd_.multiply({used.count, std::min(filters.count - column, width_),
                        tiling_.is_used(plane) ? channels.count : 0,
                        image + plane * image_.stride + used.first * image_.pitch, image_.pitch, 1,
                        weights + plane * weights_.stride + column * kDepth, width_,
                        sums + plane * sums_.stride + used.first * sums_.pitch + column,
                        sums_.pitch, kc_block > 0, column == 0 ? &prefetcher : nullptr});
      }
    }
  }

  static constexpr int64_t kDepth = 128;  // KC.
  int64_t task_filters_;
  std::vector<int64_t> rows_;
  Planes image_;
};

}  // namespace

std::unique_ptr<Kernel> winograd_kernel(const KernelSpec& spec) {
  if (Tiling(spec.launch).count() >= spec.launch.product.shape.back())
    return std::make_unique<ByTiles>(spec);
  return std::make_unique<ByFilters>(spec);
}

}  // namespace onnxgrad::cpu
