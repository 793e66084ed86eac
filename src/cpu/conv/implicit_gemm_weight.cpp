// The implicit GEMM's weight gradient, in bf16 only. For each tap t:
//   dW[t][channels, filters] = sum over rows r of X[r + shift(t), :]^T * dY[r, :]
// A task accumulates all taps for a tile of channels and filters, over one block of rows (the
// GEMM's K) at a time. The image's block is transposed once, and a tap's shift is then a column
// offset in A.
#include "core/convert.hpp"
#include "cpu/conv/implicit_gemm.hpp"
#include "cpu/gemm/split_k.hpp"

namespace onnxgrad::cpu {
namespace {

constexpr int64_t kStep = 2 * Amx::kSide;
constexpr int64_t kSumsSize = l2_floats(5, 8);

/// A geometry that lays out dY in the same rows as `image`, with zeros in the idle ones.
std::array<AxisGeometry, 3> in_rows_of(const Im2col& image, const ConvGeometry& geometry) {
  std::array<AxisGeometry, 3> axes;
  for (size_t axis = 0; axis < axes.size(); ++axis)
    axes[axis] = {.count = image.axes[axis].count, .source_size = geometry.result[axis]};
  return axes;
}

struct WeightPlan {
  WeightPlan(const ImplicitGemm& implicit, int workers) {
    const GemmOperands& product = *implicit.product;
    const int64_t rows = implicit.image.rows(), taps = std::ssize(implicit.taps);
    const int64_t results = product.batches * product.m * product.n;
    split_rows = round_up(
        ceil_div(rows,
                 power_of_two_below(std::min<int64_t>({rows / 1024, (1 << 20) / results, 32}))),
        Amx::kDepth);
    k_splits = ceil_div(rows, split_rows);
    block_rows = even_length(split_rows, 512, Amx::kDepth);
    // Shrink the tile until it fits the cache and there are enough tasks. The epilogue is faster on
    // long rows, so the channels shrink before the filters.
    for (int64_t tallest = 128, widest = 256;;
         (2 * tallest >= widest && tallest > kStep ? tallest : widest) /= 2) {
      channels =
          even_length(implicit.channels, tallest, implicit.channels > tallest ? kStep : Amx::kSide);
      filters = even_length(product.n, widest, product.n > widest ? kStep : Amx::kSide);
      down = ceil_div(implicit.channels, channels);
      across = ceil_div(product.n, filters);
      tiles = product.batches * down * across;
      size = taps * channels * filters;
      if (widest == kStep || (size <= kSumsSize && k_splits * tiles >= 2 * workers - 1)) break;
    }
  }

  int64_t channels, filters, size;  // One tile of dW, and its floats over all taps.
  int64_t down, across, tiles;      // Tiles along channels, along filters, and in all groups.
  int64_t k_splits, split_rows, block_rows;
};

class ImplicitGemmWeight : public Kernel {
 public:
  ImplicitGemmWeight(const KernelSpec& spec, ImplicitGemm implicit)
      : simd_(spec.simd),
        workers_(workers_for(
            static_cast<double>(implicit.product->batches) * implicit_gemm_weight_cycles(implicit),
            spec.workers)),
        implicit_(std::move(implicit)),
        gradient_(simd_, spec.launch.inputs[1],
                  in_rows_of(implicit_.image, geometry_of(spec.launch)),
                  implicit_.product->batches),
        plan_(implicit_, workers_),
        pitch_(implicit_.microkernel.a_pitch(plan_.block_rows + implicit_.halo())),
        epilogue_(spec, *this, std::ssize(implicit_.taps) * ceil_div(implicit_.channels, kStep)),
        laid_(worker_bytes,
              (plan_.block_rows + implicit_.halo()) *
                  implicit_.microkernel.packed_depth(std::max(plan_.channels, plan_.filters))),
        packed_a_(worker_bytes, implicit_.planes * plan_.channels * pitch_),
        packed_b_(worker_bytes, implicit_.microkernel.b_size(plan_.block_rows, plan_.filters)) {
    if (plan_.k_splits > 1) {
      split_k_ = {shared_bytes, plan_.k_splits, plan_.tiles * plan_.size};
    } else {
      sums_ = {worker_bytes, plan_.size + kMostLanes};
    }
  }

  void run(const Frame& frame) override {
    const int64_t taps = std::ssize(implicit_.taps), tap_size = plan_.channels * plan_.filters;
    epilogue_.begin(frame);
    parallel_for(plan_.k_splits * plan_.tiles, workers_, [&](int64_t task, int worker) {
      const ResultTile tile = tile_of(frame, worker, task % plan_.tiles);
      float* const sums = plan_.k_splits > 1 ? split_k_.partial(frame, 0) + task * plan_.size
                                             : sums_.in(frame.scratch_of(worker));
      const Range rows = Range{0, gradient_.rows()}.piece(task / plan_.tiles, plan_.split_rows);
      for (int64_t block = 0; block * plan_.block_rows < rows.count; ++block)
        compute(tile, rows.piece(block, plan_.block_rows), block > 0, sums);
      for (int64_t tap = 0; plan_.k_splits == 1 && tap < taps; ++tap)
        emit(tile, tap, sums + tap * tap_size);
    });
    if (plan_.k_splits > 1) {
      split_k_.reduce(
          frame, simd_, plan_.tiles * taps, workers_,
          [&](int64_t number) {
            return Runs{number * tap_size, tap_size};
          },
          [&](int64_t number, int worker, float* totals) {
            emit(tile_of(frame, worker, number / taps), number % taps, totals);
          });
    }
    epilogue_.finish(frame);
  }

 private:
  struct ResultTile {
    const Frame& frame;
    int worker;
    int64_t group;
    Range channels, filters;
  };

  ResultTile tile_of(const Frame& frame, int worker, int64_t number) const {
    const auto [line, across] = divide(number, plan_.across);
    return {frame, worker, line / plan_.down,
            Range{0, implicit_.channels}.piece(line % plan_.down, plan_.channels),
            Range{0, implicit_.product->n}.piece(across, plan_.filters)};
  }

  /// Copies a block of `im2col` to scratch as row-major bf16, from where it is packed as A or B.
  Matrix lay(const ResultTile& tile, const Im2col& im2col, Range rows, Range columns) const {
    float* const laid = laid_.in(tile.frame.scratch_of(tile.worker));
    const int64_t pitch = implicit_.microkernel.packed_depth(columns.count);
    im2col.pack(tile.frame, tile.group, rows, columns, implicit_.microkernel, laid, pitch);
    return {DType::BFloat16, laid, {rows.count, columns.count, 2 * pitch, 1}};
  }

  void compute(const ResultTile& tile, Range rows, bool accumulate, float* sums) const {
    std::byte* const scratch = tile.frame.scratch_of(tile.worker);
    const int64_t plane_size = plan_.channels * pitch_;
    const Range reached{rows.first, round_up(rows.count, Amx::kDepth) + implicit_.halo()};
    for (int64_t plane = 0; plane < implicit_.planes; ++plane) {
      const Range columns{plane * implicit_.channels + tile.channels.first, tile.channels.count};
      implicit_.microkernel.pack_a(lay(tile, implicit_.image, reached, columns).transposed(),
                                   packed_a_.in(scratch) + plane * plane_size, pitch_);
    }
    implicit_.microkernel.pack_b(lay(tile, gradient_, rows, tile.filters), 0, rows.count,
                                 packed_b_.in(scratch));
    MicrokernelArgs job{};
    job.n = tile.filters.count;
    job.k = rows.count;
    job.a_row_stride = pitch_;
    job.ldc = plan_.filters;
    job.accumulate = accumulate;
    implicit_.microkernel.set_b(packed_b_.in(scratch), rows.count, job);
    for (int64_t first = 0; first < tile.channels.count; first += kStep) {
      job.m = round_up(std::min(tile.channels.count - first, kStep), Amx::kSide);
      job.c = sums + first * plan_.filters;
      for (const ImplicitGemm::TapRows& tap : implicit_.taps) {
        const float* const start = packed_a_.in(scratch) + tap.plane * plane_size + first * pitch_;
        job.a = static_cast<const float*>(advance(start, tap.shift, size_of(DType::BFloat16)));
        implicit_.microkernel.multiply(job);
        job.c += plan_.channels * plan_.filters;
      }
    }
  }

  void emit(const ResultTile& tile, int64_t tap, float* sums) const {
    const int64_t first = tap * implicit_.channels;
    // A reduction part is always kStep channels of one tap, since the tile size depends on the
    // number of threads, and the order of sums must not.
    const auto part_of = [&](int64_t row) {
      const int64_t block = divide(row - first, kStep).quotient;
      return ReductionPart{block * std::ssize(implicit_.taps) + tap, first + (block + 1) * kStep};
    };
    emit_block(epilogue_, tile.frame, tile.worker,
               {*implicit_.product,
                tile.group,
                {first + tile.channels.first, tile.channels.count},
                tile.filters,
                {sums, plan_.filters}},
               part_of);
  }

  const Simd& simd_;
  int workers_;
  ImplicitGemm implicit_;
  Im2col gradient_;
  WeightPlan plan_;
  int64_t pitch_;  // The row stride of packed A, the image's transposed block.
  ExpressionRunner epilogue_;
  SplitK split_k_;
  Scratch<float> laid_, packed_a_, packed_b_, sums_;
};

}  // namespace

double implicit_gemm_weight_cycles(const ImplicitGemm& implicit) {
  const WeightPlan plan(implicit, 1);
  const int64_t laid =
      implicit.planes * round_up(plan.channels, Amx::kDepth) * (plan.block_rows + implicit.halo());
  if (plan.size + laid / 2 > 3 * kSumsSize) return std::numeric_limits<double>::infinity();
  const double block =
      static_cast<double>(plan.block_rows * plan.size) / implicit.microkernel.macs_per_cycle() +
      0.65 * static_cast<double>(laid) + 0.4 * static_cast<double>(plan.block_rows * plan.filters) +
      0.3 * static_cast<double>(plan.size);
  const int64_t blocks = plan.down * plan.across * ceil_div(implicit.image.rows(), plan.block_rows);
  // The epilogue is slower when a tile covers only part of each row of dW.
  const int64_t scattered = plan.across > 1 ? implicit.product->m * implicit.product->n : 0;
  return static_cast<double>(blocks) * block + 0.5 * static_cast<double>(scattered) + 1000;
}

std::unique_ptr<Kernel> implicit_gemm_weight_kernel(const KernelSpec& spec, ImplicitGemm implicit) {
  return std::make_unique<ImplicitGemmWeight>(spec, std::move(implicit));
}

}  // namespace onnxgrad::cpu
