// Winograd's forward pass. With the weights flipped and transposed, it is the data gradient too.
#include "core/convert.hpp"
#include "cpu/thread_pool.hpp"
#include "cpu/winograd.hpp"

namespace onnxgrad::cpu {
namespace {

constexpr int64_t kTaskTiles = 24;
constexpr int64_t kWeightRows = 16;  // Of a panel, transformed together.

class WinogradImage : public Winograd {
 public:
  explicit WinogradImage(const Setting& setting)
      : Winograd(setting, setting.step.product),
        width_(std::min(simd_.panel_columns, simd_.padded(filters_))),
        panels_(ceil_div(filters_, width_)),
        part_tiles_(round_up(ceil_div(tiles_.count, 64), kTaskTiles)),
        task_panels_(by_tiles_ ? panels_ : std::max<int64_t>(32 / width_, 1)),
        sink_(setting, *this, by_tiles_ ? ceil_div(tiles_.count, part_tiles_) : kEmitParts) {
    const int64_t rows = by_tiles_ ? kTaskTiles : tiles_.count;
    image_ = {by_tiles_ ? worker_bytes : shared_bytes, rows, simd_.padded(channels_) + kMostLanes};
    weights_ = {by_tiles_ ? shared_bytes : worker_bytes, task_panels_ * channels_, width_};
    sums_ = {worker_bytes, rows, task_panels_ * width_};
    taps_ = {worker_bytes, 9 * kWeightRows * width_};
    pixels_ = {worker_bytes, 16 * sums_.pitch + kMostLanes};
    result_ = {shared_bytes, by_tiles_ ? 0 : step_.expression.size + kMostLanes};
  }

  void run(const Frame& frame) override {
    sink_.begin(frame);
    by_tiles_ ? run_by_tiles(frame) : run_by_filters(frame);
    sink_.finish(frame);
  }

 private:
  void run_by_tiles(const Frame& frame) const {
    float* const weights = weights_.place.in(frame.shared_scratch);
    parallel_for(panels_, workers_, [&](int64_t panel, int worker) {
      transform_weights(frame, worker, panel, weights + panel * channels_ * width_);
    });
    parallel_for(ceil_div(tiles_.count, part_tiles_), workers_, [&](int64_t part, int worker) {
      float* const image = image_.place.in(frame.scratch_of(worker));
      const Range own = tiles_.piece(part, part_tiles_);
      for (int64_t block = 0; block * kTaskTiles < own.count; ++block) {
        const Range tiles = own.piece(block, kTaskTiles);
        transform_image(frame, worker, tiles, image_, image);
        multiply(frame, worker, image, tiles.count, weights, filters_,
                 own.piece(block + 1, kTaskTiles));
        write_tiles(frame, worker, part, tiles, {0, filters_}, sink_.direct_target(frame));
      }
    });
  }

  void run_by_filters(const Frame& frame) const {
    transform_whole_image(frame, image_);
    float* const direct = sink_.direct_target(frame);
    float* const result = direct != nullptr ? direct : result_.in(frame.shared_scratch);
    parallel_for(ceil_div(panels_, task_panels_), workers_, [&](int64_t task, int worker) {
      float* const weights = weights_.place.in(frame.scratch_of(worker));
      const Range panels = Range{0, panels_}.piece(task, task_panels_);
      for (int64_t i = 0; i < panels.count; ++i) {
        transform_weights(frame, worker, panels.first + i, weights + i * channels_ * width_);
      }
      const Range filters = Range{0, filters_}.piece(task, task_panels_ * width_);
      multiply(frame, worker, image_.place.in(frame.shared_scratch), tiles_.count, weights,
               filters.count, {0, 0});
      write_tiles(frame, worker, 0, tiles_, filters, result);
    });
    if (direct == nullptr) emit_all(frame, sink_, result);
  }

  void transform_weights(const Frame& frame, int worker, int64_t panel, float* planes) const {
    const ir::View& weight = step_.inputs[1];
    const bool flips = step_.op == ir::Op::ConvDataGrad;
    const Range columns = Range{0, filters_}.piece(panel, width_);
    float* const taps = taps_.in(frame.scratch_of(worker));
    if (columns.count < width_) std::fill_n(taps, 9 * kWeightRows * width_, 0.0F);
    std::array<const float*, 9> sources;
    for (int64_t row = 0; row < channels_; row += kWeightRows) {
      const Block block{std::min(channels_ - row, kWeightRows), columns.count, flips ? 1 : filters_,
                        flips ? channels_ : 1};
      for (int64_t tap = 0; tap < 9; ++tap) {
        const int64_t offset = (flips ? 8 - tap : tap) * channels_ * filters_ +
                               row * block.row_stride + columns.first * block.column_stride;
        float* const copy = taps + tap * kWeightRows * width_;
        simd_.load_block(weight.dtype, advance(frame.at(weight), offset, size_of(weight.dtype)),
                         block, copy, width_);
        simd_.round_run(copy, block.rows * width_, weight.rounding);
        sources[tap] = copy;
      }
      simd_.winograd.from_weight(sources.data(), block.rows * width_, planes + row * width_,
                                 weights_.stride);
    }
  }

  void multiply(const Frame& frame, int worker, const float* image, int64_t tiles,
                const float* weights, int64_t filters, Range next_tiles) const {
    const Range next = lines_under(step_.inputs[0], next_tiles);
    float* const sums = sums_.place.in(frame.scratch_of(worker));
    for (int plane = 0; plane < kPlanes; ++plane) {
      for (int64_t column = 0; column < filters; column += width_) {
        Ahead ahead;
        if (column == 0) announce(frame, step_.inputs[0], next, plane, ahead);
        if (plane + 1 < kPlanes) {
          weights_.announce(weights + column * channels_, plane + 1, channels_, width_, ahead);
          const Range rows =
              Range{0, tiles}.piece(column / width_, ceil_div(tiles, ceil_div(filters, width_)));
          if (!by_tiles_)
            image_.announce(image + rows.first * image_.pitch, plane + 1, rows.count, channels_,
                            ahead);
        }
        simd_.multiply({tiles, std::min(filters - column, width_), channels_,
                        image + plane * image_.stride, image_.pitch, 1,
                        weights + plane * weights_.stride + column * channels_, width_,
                        sums + plane * sums_.stride + column, sums_.pitch, false, &ahead});
      }
    }
  }

  /// To `result` or, if that is null, through the expression.
  void write_tiles(const Frame& frame, int worker, int64_t part, Range tiles, Range filters,
                   float* result) const {
    const float* const sums = sums_.place.in(frame.scratch_of(worker));
    float* const buffer = pixels_.in(frame.scratch_of(worker));
    const int64_t height = step_.product.shape[1], width = step_.product.shape[2];
    const int64_t pitch = simd_.padded(filters.count);
    std::array<float*, 16> pixels;
    for (int64_t i = 0; i < 16; ++i) pixels[i] = buffer + i * pitch;
    for (int64_t i = 0; i < tiles.count; ++i) {
      simd_.winograd.to_result(sums + i * sums_.pitch, sums_.stride, filters.count, pixels.data());
      const Tile tile = tile_at(tiles.first + i);
      const int64_t columns = std::min<int64_t>(width - tile.left, 4);
      const int64_t together = pitch == filters_ ? columns : 1;
      for (int64_t row = 0; row < std::min<int64_t>(height - tile.top, 4); ++row) {
        const int64_t index =
            ((tile.sample * height + tile.top + row) * width + tile.left) * filters_ +
            filters.first;
        if (result != nullptr) {
          simd_.load_block(DType::Float32, pixels[4 * row], {columns, filters.count, pitch, 1},
                           result + index, filters_);
          continue;
        }
        for (int64_t column = 0; column < columns; column += together) {
          sink_.run(frame, worker, part, {index + column * filters_, together * filters_},
                    pixels[4 * row + column]);
        }
      }
    }
  }

  int64_t width_, panels_, part_tiles_, task_panels_;
  Interpreter sink_;
  Planes image_, weights_, sums_;
  Scratch<float> taps_, pixels_, result_;
};

}  // namespace

std::unique_ptr<Kernel> winograd_kernel(const Setting& setting) {
  return std::make_unique<WinogradImage>(setting);
}

}  // namespace onnxgrad::cpu
