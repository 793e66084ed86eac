// Winograd's weight gradient. Tiles of the image and of the output's gradient are transformed, and
// each plane is one GEMM whose K is the tiles. Its sums are then transformed back to 3x3 taps:
//   sums[channels, filters] = image[tiles, channels]^T * gradient[tiles, filters]
#include "cpu/conv/winograd.hpp"
#include "cpu/gemm/split_k.hpp"

namespace onnxgrad::cpu {
namespace {

// If channels * filters is at most this, all planes' sums stay in L2, beside a few tiles.
constexpr int64_t kSmallPlane = l2_floats(1, 64);

/// For many tiles: split-K over the tiles. A task computes one fold's gradient from one part of the
/// tiles, and the parts' results are added at the end.
class WeightByTiles : public Winograd {
 public:
  explicit WeightByTiles(const KernelSpec& spec)
      : Winograd(spec),
        tap_size_(channels_ * filters_),
        tap_pitch_(round_up(tap_size_, kMostLanes)),
        tap_count_(launch_.product.size() / tap_size_),
        block_tiles_(tap_size_ <= kSmallPlane ? 24 : 64),
        part_tiles_(ceil_div(tiles_.count, part_count())),
        parts_(ceil_div(tiles_.count, part_tiles_)),
        epilogue_(spec, *this, tap_count_),
        image_(worker_bytes, block_tiles_, simd_.padded(channels_) + kMostLanes, planes_),
        gradient_(worker_bytes, block_tiles_, simd_.padded(filters_) + kMostLanes, planes_),
        sums_(worker_bytes, channels_, simd_.padded(filters_), planes_),
        taps_(worker_bytes, fold_taps_ * sums_.pitch),
        split_k_(shared_bytes, parts_, tap_count_ * tap_pitch_) {}

  void run(const Frame& frame) override {
    parallel_for(parts_ * tiling_.folds(), workers_, [&](int64_t task, int worker) {
      const int64_t part = task / tiling_.folds(), fold = task % tiling_.folds();
      const Range own = tiles_.piece(part, part_tiles_);
      const int64_t length = ceil_div(own.count, ceil_div(own.count, block_tiles_));
      for (int64_t block = 0; block * length < own.count; ++block)
        multiply(frame, worker, fold, own.piece(block, length), block > 0,
                 own.piece(block + 1, length));
      write_taps(frame.scratch_of(worker), tiling_.fold(fold), split_k_.partial(frame, part));
    });
    epilogue_.begin(frame);
    split_k_.reduce(
        frame, simd_, tap_count_, workers_,
        [&](int64_t tap) {
          return Runs{tap * tap_pitch_, tap_size_};
        },
        [&](int64_t tap, int worker, float* totals) {
          epilogue_.run(frame, worker, tap, {tap * tap_size_, tap_size_}, totals);
        });
    epilogue_.finish(frame);
  }

 private:
  /// The number of K splits. A part must have enough tiles that transforming back and adding its
  /// partial result costs little beside its GEMMs.
  int64_t part_count() const {
    int64_t count = 2;
    while (count * tiling_.folds() < 32 &&
           4 * count * std::max<int64_t>(64, filters_) <= tiles_.count)
      count *= 2;
    return count;
  }

  void multiply(const Frame& frame, int worker, int64_t fold, Range tiles, bool accumulate,
                Range next_tiles) const {
    std::byte* const scratch = frame.scratch_of(worker);
    float* const image = image_.place.in(scratch);
    float* const gradient = gradient_.place.in(scratch);
    const TileRows rows(tiling_, tiles);
    transform_image(frame, worker, tiles, rows, {fold, 1}, image_, image);
    transform_gradient(frame, worker, tiles, rows, {0, filters_}, gradient_, gradient);
    const std::array next{elements_under(launch_.inputs[0], next_tiles),
                          elements_under(launch_.inputs[1], next_tiles)};
    for (int plane = 0; plane < planes_; ++plane) {
      if (!tiling_.is_used(plane)) continue;
      const int coming = tiling_.after(plane);
      Prefetcher prefetcher;
      for (const size_t i : {0, 1}) prefetch(frame, launch_.inputs[i], next[i], plane, prefetcher);
      if (coming > 0 && tap_size_ > kSmallPlane) {
        image_.prefetch(image, coming, tiles.count, channels_, prefetcher);
        gradient_.prefetch(gradient, coming, tiles.count, filters_, prefetcher);
      }
      const Range used = rows.of_plane(plane);
      simd_.multiply({channels_, filters_, used.count,
                      image + plane * image_.stride + used.first * image_.pitch, 1, image_.pitch,
                      gradient + plane * gradient_.stride + used.first * gradient_.pitch,
                      gradient_.pitch, sums_.place.in(scratch) + plane * sums_.stride, sums_.pitch,
                      accumulate, &prefetcher});
    }
  }

  /// Transforms `sums_` back to the fold's taps, and stores them in a partial result.
  void write_taps(std::byte* scratch, const Fold& fold, float* result) const {
    std::array<float*, 9> taps;
    std::array<int64_t, 9> numbers;
    for (int64_t tap = 0; tap < fold_taps_; ++tap) {
      taps[tap] = taps_.in(scratch) + tap * sums_.pitch;
      numbers[tap] = tiling_.tap_number(fold, tap);
    }
    for (int64_t i = 0; i < channels_; ++i) {
      transforms_.to_weight(sums_.place.in(scratch) + i * sums_.pitch, sums_.stride, filters_,
                            taps.data());
      for (int64_t tap = 0; tap < fold_taps_; ++tap) {
        if (numbers[tap] >= 0)
          std::copy_n(taps[tap], filters_, result + numbers[tap] * tap_pitch_ + i * filters_);
      }
    }
  }

  // The floats in one tap's [channels, filters], the same padded, and the taps in the whole window.
  int64_t tap_size_, tap_pitch_, tap_count_;
  int64_t block_tiles_;
  int64_t part_tiles_, parts_;
  ExpressionRunner epilogue_;
  Planes image_, gradient_, sums_;
  Scratch<float> taps_;
  SplitK split_k_;  // Here K is the tiles.
};

/// For few tiles. The whole image is transformed first. A task then sums over all tiles for kRows
/// channels and one panel of filters, and runs the epilogue on that. A worker keeps the panel's
/// transformed gradient from one task to the next.
class WeightByFilters : public Winograd {
 public:
  explicit WeightByFilters(const KernelSpec& spec)
      : Winograd(spec),
        width_(std::max<int64_t>(simd_.panel_columns, 32)),
        blocks_(ceil_div(channels_, kRows)),
        parts_(tiling_.folds() * blocks_),
        epilogue_(spec, *this, parts_),
        sorted_(tiling_, tiles_),
        rows_(rows_in_blocks(tiles_.count)),
        image_(shared_bytes, tiles_.count, simd_.padded(depth_) + kMostLanes, planes_),
        gradient_(worker_bytes, tiles_.count, width_, planes_),
        sums_(worker_bytes, kRows, width_, planes_),
        taps_(worker_bytes, fold_taps_ * kRows * width_ + kMostLanes) {}

  void run(const Frame& frame) override {
    epilogue_.begin(frame);
    transform_whole_image(frame, rows_, image_);
    for (int worker = 0; worker < workers_; ++worker) *held_.in(frame.scratch_of(worker)) = -1;
    parallel_for(ceil_div(filters_, width_) * parts_, workers_, [&](int64_t task, int worker) {
      std::byte* const scratch = frame.scratch_of(worker);
      const int64_t panel = task / parts_, part = task % parts_, fold = part / blocks_;
      const Range filters = Range{0, filters_}.piece(panel, width_);
      const Range channels = Range{0, channels_}.piece(part % blocks_, kRows);
      if (std::exchange(*held_.in(scratch), panel) != panel) {
        transform_gradient(frame, worker, tiles_, sorted_, filters, gradient_,
                           gradient_.place.in(scratch));
      }
      multiply(frame, worker, {fold * channels_ + channels.first, channels.count}, filters);
      write_taps(frame, worker, part, tiling_.fold(fold), channels, filters);
    });
    epilogue_.finish(frame);
  }

 private:
  static constexpr int64_t kRows = 48;

  void multiply(const Frame& frame, int worker, Range channels, Range filters) const {
    std::byte* const scratch = frame.scratch_of(worker);
    const float* const image = image_.place.in(frame.shared_scratch) + channels.first;
    const float* const gradient = gradient_.place.in(scratch);
    for (int plane = 0; plane < planes_; ++plane) {
      if (!tiling_.is_used(plane)) continue;
      const int coming = tiling_.after(plane);
      Prefetcher prefetcher;
      if (coming > 0) {
        image_.prefetch(image, coming, tiles_.count, channels.count, prefetcher);
        gradient_.prefetch(gradient, coming, tiles_.count, filters.count, prefetcher);
      }
      const Range used = sorted_.of_plane(plane);
      simd_.multiply({channels.count, filters.count, used.count,
                      image + plane * image_.stride + used.first * image_.pitch, 1, image_.pitch,
                      gradient + plane * gradient_.stride + used.first * gradient_.pitch,
                      gradient_.pitch, sums_.place.in(scratch) + plane * sums_.stride, width_,
                      false, &prefetcher});
    }
  }

  void write_taps(const Frame& frame, int worker, int64_t part, const Fold& fold, Range channels,
                  Range filters) const {
    std::byte* const scratch = frame.scratch_of(worker);
    std::array<float*, 9> taps;
    for (int64_t tap = 0; tap < fold_taps_; ++tap)
      taps[tap] = taps_.in(scratch) + tap * kRows * width_;
    transforms_.to_weight(sums_.place.in(scratch), sums_.stride, channels.count * width_,
                          taps.data());
    for (int64_t tap = 0; tap < fold_taps_; ++tap) {
      const int64_t number = tiling_.tap_number(fold, tap);
      if (number < 0) continue;
      const int64_t first = (number * channels_ + channels.first) * filters_ + filters.first;
      epilogue_.take(frame, worker, part, {first, filters.count, channels.count, filters_},
                     taps[tap], width_);
    }
  }

  int64_t width_;   // Filters per panel.
  int64_t blocks_;  // Blocks of kRows channels.
  int64_t parts_;   // Tasks per panel. Each is one part of the epilogue's reductions.
  ExpressionRunner epilogue_;
  TileRows sorted_;
  std::vector<int64_t> rows_;
  Planes image_, gradient_, sums_;
  Scratch<float> taps_;
  Scratch<int64_t> held_{worker_bytes, 1};  // Which panel of filters is in `gradient_`.
};

}  // namespace

std::unique_ptr<Kernel> winograd_weight_kernel(const KernelSpec& spec) {
  if (Tiling(spec.launch).count() >= 2 * spec.launch.product.shape.back())
    return std::make_unique<WeightByTiles>(spec);
  return std::make_unique<WeightByFilters>(spec);
}

}  // namespace onnxgrad::cpu
