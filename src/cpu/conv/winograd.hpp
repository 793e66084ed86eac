// What the passes of Winograd's convolution share. An image is cut into tiles of 4x4 results, or 4.
// Each becomes one row in each of 36 planes, or 6, and the convolution a matrix product in each
// plane.
#pragma once

#include "cpu/conv/winograd_tiles.hpp"
#include "cpu/expression/runner.hpp"
#include "cpu/gemm/gemm.hpp"

namespace onnxgrad::cpu {

/// Matrices in scratch. Their sizes are padded, so that they do not share cache sets.
struct Planes {
  Planes() = default;
  Planes(size_t& total, int64_t rows, int64_t row_pitch, int count)
      : pitch(row_pitch),
        stride((round_up(rows * pitch, 16) / 16 | 1) * 16),
        place(total, count * stride) {}

  /// Adds a block of one plane. `first` is its start in the first plane.
  void prefetch(const float* first, int plane, int64_t rows, int64_t columns,
                Prefetcher& prefetcher) const {
    constexpr int64_t kSize = sizeof(float);
    prefetcher.add(first + plane * stride, columns * kSize, rows, pitch * kSize);
  }

  int64_t pitch = 0, stride = 0;
  Scratch<float> place;
};

class Winograd : public Kernel {
 protected:
  explicit Winograd(const KernelSpec& spec);

  /// These write one row of each plane for each of `tiles`.
  void transform_image(const Frame& frame, int worker, Range tiles, TileRows rows, Range folds,
                       const Planes& planes, float* first_row) const;
  void transform_gradient(const Frame& frame, int worker, Range tiles, TileRows rows,
                          Range channels, const Planes& planes, float* first_row) const;
  /// The elements of `image` that `tiles` cover, with a margin.
  Range elements_under(const ir::View& image, Range tiles) const;
  /// Adds one plane's share of `elements`.
  void prefetch(const Frame& frame, const ir::View& image, Range elements, int plane,
                Prefetcher& prefetcher) const;
  /// The row of each tile, if they are sorted in such blocks.
  std::vector<int64_t> rows_in_blocks(int64_t block_tiles) const;
  /// Of all tiles, on all workers.
  void transform_whole_image(const Frame& frame, std::span<const int64_t> rows,
                             const Planes& planes) const;

  const Simd& simd_;
  const ir::Launch& launch_;
  int workers_;
  Tiling tiling_;
  const WinogradTransforms& transforms_;
  int planes_, fold_taps_;
  Range tiles_;
  int64_t channels_, filters_;  // Of operand 0, and of the image that is cut into tiles.
  int64_t depth_;               // The channels of all folds.

 private:
  /// Between the pixels of an operand that neighbouring results see, along axis 1 or 2.
  int64_t stride_in(const ir::View& image, size_t axis) const {
    return &image == launch_.inputs.data() ? tiling_.axis(axis).stride : 1;
  }
  /// Points `pixels`, `side` along each transformed axis, at those of `place` in `image`, as floats
  /// in whole vectors, and the others at zeros. A slice of -1 lies outside it.
  void find_pixels(const Frame& frame, int worker, const ir::View& image, const Tile& place,
                   int side, Range channels, const float** pixels) const;
  void transform_image(const Frame& frame, int worker, const Tile& tile, Range folds, float* row,
                       int64_t stride) const;

  Scratch<float> converted_;
};

/// The forward pass, or the data gradient. With many tiles, a task of these kernels takes some
/// tiles and all filters. With few, the weights are the larger operand, so the whole image is
/// transformed first, and a task takes some filters.
std::unique_ptr<Kernel> winograd_kernel(const KernelSpec& spec);
std::unique_ptr<Kernel> winograd_weight_kernel(const KernelSpec& spec);

}  // namespace onnxgrad::cpu
