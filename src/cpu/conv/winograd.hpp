// Winograd convolution F(4x4, 3x3), or F(4, 3) along a single axis (Lavin and Gray, "Fast
// Algorithms for Convolutional Neural Networks", 2016). This is what its three passes share.
// The result is cut into tiles of 4x4, each of which reads 6x6 pixels. These are transformed into
// 36 points, or 6 in 1-D. A "plane" is the matrix of one point for all tiles, and the convolution
// is one GEMM per plane, whose results are transformed back:
//   sums[tiles, filters] = image[tiles, channels] * weights[channels, filters]
#pragma once

#include "cpu/conv/winograd_tiles.hpp"
#include "cpu/expression/runner.hpp"
#include "cpu/gemm/gemm.hpp"

namespace onnxgrad::cpu {

/// One matrix per plane, in scratch. The stride between planes is an odd number of cache lines, so
/// that they do not compete for the same cache sets.
struct Planes {
  Planes() = default;
  Planes(size_t& total, int64_t rows, int64_t row_pitch, int count)
      : pitch(row_pitch),
        stride((round_up(rows * pitch, 16) / 16 | 1) * 16),
        place(total, count * stride) {}

  /// Queues a block of one plane for prefetching. `first` is where that block starts in plane 0.
  void prefetch(const float* first, int plane, int64_t rows, int64_t columns,
                Prefetcher& prefetcher) const {
    constexpr int64_t kSize = sizeof(float);
    prefetcher.add(first + plane * stride, columns * kSize, rows, pitch * kSize);
  }

  int64_t pitch = 0, stride = 0;  // Floats between rows, and between planes.
  Scratch<float> place;
};

class Winograd : public Kernel {
 protected:
  explicit Winograd(const KernelSpec& spec);

  /// Transform `tiles` of input 0, or of the output's gradient. Each tile becomes one row in every
  /// plane, at the place that `rows` gives it.
  void transform_image(const Frame& frame, int worker, Range tiles, TileRows rows, Range folds,
                       const Planes& planes, float* first_row) const;
  void transform_gradient(const Frame& frame, int worker, Range tiles, TileRows rows,
                          Range channels, const Planes& planes, float* first_row) const;
  /// Roughly the range of `image`'s elements that `tiles` read, for prefetching. It may be empty.
  Range elements_under(const ir::View& image, Range tiles) const;
  /// Queues slice number `plane` of `elements`, so that prefetching is spread over all planes'
  /// GEMMs.
  void prefetch(const Frame& frame, const ir::View& image, Range elements, int plane,
                Prefetcher& prefetcher) const;
  /// Each tile's row in the planes, when TileRows sorts each block of `block_tiles` tiles.
  std::vector<int64_t> rows_in_blocks(int64_t block_tiles) const;
  /// Transforms all tiles of input 0 into shared scratch, in parallel. Tile `i` goes to row
  /// `rows[i]`.
  void transform_whole_image(const Frame& frame, std::span<const int64_t> rows,
                             const Planes& planes) const;

  const Simd& simd_;
  const ir::Launch& launch_;
  int workers_;
  Tiling tiling_;
  const WinogradTransforms& transforms_;
  int planes_, fold_taps_;
  Range tiles_;
  int64_t channels_, filters_;  // The channels of input 0, and of the launch's result.
  int64_t depth_;               // Folds times channels: K in the forward pass.

 private:
  /// The stride in `image` between neighbouring results, along axis 1 or 2. It is the convolution's
  /// for input 0, and 1 for the output's gradient.
  int64_t stride_in(const ir::View& image, size_t axis) const {
    return &image == launch_.inputs.data() ? tiling_.axis(axis).stride : 1;
  }
  /// Fills `pixels` with pointers to a patch of `image`, which has `side` pixels along each
  /// transformed axis. Each points at `channels`, padded to whole vectors. Pixels outside `place`
  /// or the image point at zeros, as all do if `place.slice` is -1. Returns whether they are bf16,
  /// and not float32.
  bool find_pixels(const Frame& frame, int worker, const ir::View& image, const Tile& place,
                   int side, Range channels, const void** pixels) const;
  void transform_image(const Frame& frame, int worker, const Tile& tile, Range folds, float* row,
                       int64_t stride) const;

  Scratch<float> converted_;
};

/// The forward pass, or the data gradient. With many tiles, a task takes some tiles and all
/// filters. With few, the weights are the larger operand, so the whole image is transformed first,
/// and a task takes some filters. The weight gradient chooses between the same two ways.
std::unique_ptr<Kernel> winograd_kernel(const KernelSpec& spec);
std::unique_ptr<Kernel> winograd_weight_kernel(const KernelSpec& spec);

}  // namespace onnxgrad::cpu
