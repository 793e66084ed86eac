// Winograd's weight gradient: in each plane, the image's tiles transposed times the gradient's.
#include "cpu/thread_pool.hpp"
#include "cpu/winograd.hpp"

namespace onnxgrad::cpu {
namespace {

constexpr int64_t kDepth = 64;  // Tiles that are multiplied together, where there are many.
constexpr int64_t kRows = 48;   // Channels that are finished together, where there are few.

class WinogradWeight : public Winograd {
 public:
  explicit WinogradWeight(const Setting& setting)
      : Winograd(setting, setting.step.inputs[1]),
        size_(step_.expression.size),
        part_tiles_(ceil_div(tiles_.count, by_tiles_ ? part_count() : 1)),
        parts_(ceil_div(tiles_.count, part_tiles_)),
        width_(by_tiles_ ? simd_.padded(filters_) : std::max<int64_t>(simd_.panel_columns, 32)),
        sink_(setting, *this, kEmitParts) {
    const int64_t rows = by_tiles_ ? kDepth : tiles_.count;
    image_ = {by_tiles_ ? worker_bytes : shared_bytes, rows, simd_.padded(channels_) + kMostLanes};
    gradient_ = {worker_bytes, rows, width_ + (by_tiles_ ? kMostLanes : 0)};
    sums_ = {worker_bytes, by_tiles_ ? channels_ : kRows, width_};
    taps_ = {worker_bytes, 9 * width_};
    results_ = {shared_bytes, parts_ * size_ + kMostLanes};
  }

  void run(const Frame& frame) override {
    float* const results = results_.in(frame.shared_scratch);
    by_tiles_ ? run_by_tiles(frame, results) : run_by_filters(frame, results);
    sink_.begin(frame);
    emit_all(frame, sink_, results);
    sink_.finish(frame);
  }

 private:
  /// Each part has a result of its own, which must cost little beside its work.
  int64_t part_count() const {
    int64_t count = 2;
    while (count < 32 && 4 * count * std::max(kDepth, filters_) <= tiles_.count) count *= 2;
    return count;
  }

  void run_by_tiles(const Frame& frame, float* results) const {
    parallel_for(parts_, workers_, [&](int64_t part, int worker) {
      float* const image = image_.place.in(frame.scratch_of(worker));
      float* const gradient = gradient_.place.in(frame.scratch_of(worker));
      const Range own = tiles_.piece(part, part_tiles_);
      const int64_t blocks = ceil_div(own.count, kDepth);
      for (int64_t block = 0; block < blocks; ++block) {
        const Range tiles = own.piece(block, ceil_div(own.count, blocks));
        transform_image(frame, worker, tiles, image_, image);
        transform_gradient(frame, worker, tiles, {0, filters_}, gradient_, gradient);
        multiply(frame, worker, image, channels_, filters_, tiles.count, block > 0,
                 own.piece(block + 1, ceil_div(own.count, blocks)));
      }
      write_taps(frame, worker, {0, channels_}, {0, filters_}, results + part * size_);
    });
    parallel_for(9, workers_, [&](int64_t tap, int /*worker*/) {
      float* const totals = results + tap * size_ / 9;
      for (int64_t part = 1; part < parts_; ++part) {
        simd_.sum_floats(totals, totals + part * size_, {1, size_ / 9, 0, 1});
      }
    });
  }

  void run_by_filters(const Frame& frame, float* result) const {
    transform_whole_image(frame, image_);
    parallel_for(ceil_div(filters_, width_), workers_, [&](int64_t task, int worker) {
      const Range filters = Range{0, filters_}.piece(task, width_);
      transform_gradient(frame, worker, tiles_, filters, gradient_,
                         gradient_.place.in(frame.scratch_of(worker)));
      for (int64_t block = 0; block * kRows < channels_; ++block) {
        const Range channels = Range{0, channels_}.piece(block, kRows);
        multiply(frame, worker, image_.place.in(frame.shared_scratch) + channels.first,
                 channels.count, filters.count, tiles_.count, false, {0, 0});
        write_taps(frame, worker, channels, filters, result);
      }
    });
  }

  void multiply(const Frame& frame, int worker, const float* image, int64_t channels,
                int64_t filters, int64_t tiles, bool accumulate, Range next_tiles) const {
    const std::array next{lines_under(step_.inputs[0], next_tiles),
                          lines_under(step_.inputs[1], next_tiles)};
    std::byte* const scratch = frame.scratch_of(worker);
    for (int plane = 0; plane < kPlanes; ++plane) {
      Ahead ahead;
      for (const size_t i : {0, 1}) announce(frame, step_.inputs[i], next[i], plane, ahead);
      // Small planes stay in the cache.
      if (plane + 1 < kPlanes && channels_ * filters_ > 4096) {
        image_.announce(image, plane + 1, tiles, channels, ahead);
        gradient_.announce(gradient_.place.in(scratch), plane + 1, tiles, filters, ahead);
      }
      simd_.multiply({channels, filters, tiles, image + plane * image_.stride, 1, image_.pitch,
                      gradient_.place.in(scratch) + plane * gradient_.stride, gradient_.pitch,
                      sums_.place.in(scratch) + plane * sums_.stride, width_, accumulate, &ahead});
    }
  }

  void write_taps(const Frame& frame, int worker, Range channels, Range filters,
                  float* result) const {
    std::byte* const scratch = frame.scratch_of(worker);
    std::array<float*, 9> taps;
    for (int64_t tap = 0; tap < 9; ++tap) taps[tap] = taps_.in(scratch) + tap * width_;
    for (int64_t i = 0; i < channels.count; ++i) {
      simd_.winograd.to_weight(sums_.place.in(scratch) + i * width_, sums_.stride, filters.count,
                               taps.data());
      simd_.load_block(DType::Float32, taps[0], {9, filters.count, width_, 1},
                       result + (channels.first + i) * filters_ + filters.first, size_ / 9);
    }
  }

  int64_t size_, part_tiles_, parts_, width_;
  Interpreter sink_;
  Planes image_, gradient_, sums_;
  Scratch<float> taps_, results_;
};

}  // namespace

std::unique_ptr<Kernel> winograd_weight_kernel(const Setting& setting) {
  return std::make_unique<WinogradWeight>(setting);
}

}  // namespace onnxgrad::cpu
