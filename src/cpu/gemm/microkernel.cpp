// Chooses a microkernel by estimated cost, and packs A and B for it.
#include "cpu/gemm/microkernel.hpp"

#include <algorithm>
#include <cstring>

#include "core/convert.hpp"

namespace onnxgrad::cpu {
namespace {

// An operand that AMX's packing routines cannot read directly is first converted to float32, in
// pieces of this size: rows of A or columns of B, by elements of K.
constexpr int64_t kStagedLines = 16, kStagedDepth = 128;

}  // namespace

void Matrix::prefetch(Prefetcher& prefetcher, Prefetcher::Use use) const {
  const auto size = static_cast<int64_t>(size_of(dtype));
  if (block.column_stride == 1) {
    prefetcher.add(data, block.columns * size, block.rows, block.row_stride * size, use);
  } else if (block.row_stride == 1) {
    prefetcher.add(data, block.rows * size, block.columns, block.column_stride * size, use);
  }
}

bool has_bf16_operands(const ir::Launch& launch) {
  return std::ranges::all_of(launch.inputs, [](const ir::View& view) {
    return view.seen_as() == DType::BFloat16 || is_float8(view.dtype);
  });
}

Microkernel Microkernel::best(const Simd& simd, const Extent& extent, bool is_narrow) {
  const Microkernel vectors(simd, is_narrow && simd.multiply_pairs != nullptr ? Bf16Dot : Fma);
  const Microkernel tiles(simd, is_narrow ? AmxBf16 : AmxBf16x3);
  // AMX lowers the clock by a quarter, for other kernels too, so it must win by a clear margin.
  const bool pays = 1.3 * tiles.cycles(extent) < vectors.cycles(extent);
  return simd.amx.multiply != nullptr && pays ? tiles : vectors;
}

double Microkernel::macs_per_cycle() const {
  return form_ == AmxBf16 ? 320 : form_ == AmxBf16x3 ? 64 : 2 * static_cast<double>(simd_->lanes);
}

double Microkernel::cycles(const Extent& extent) const {
  const auto rows = static_cast<double>(round_up(extent.m, uses_amx() ? Amx::kSide : 1));
  const auto columns = static_cast<double>(simd_->padded(extent.n));
  const auto depth = static_cast<double>(round_up(extent.k, kr()));
  const double packed = static_cast<double>(extent.m) + (extent.is_b_kept ? 0 : columns);
  const double storing = uses_amx() ? 0.3 : 0.06;
  return rows * columns * (depth / macs_per_cycle() + storing) + packing_cycles() * packed * depth +
         (uses_amx() ? 1000 : 0);
}

int64_t Microkernel::packed_depth(int64_t depth) const {
  return form_ == Fma ? depth : round_up(depth, kr()) / 2 * terms();
}

int64_t Microkernel::a_pitch(int64_t depth) const {
  return packed_depth(depth) | Amx::kSide;  // An odd number of cache lines.
}

int64_t Microkernel::a_size(int64_t rows, int64_t depth) const {
  return uses_amx() ? round_up(rows, Amx::kSide) * a_pitch(depth) : rows * depth;
}

int64_t Microkernel::b_size(int64_t depth, int64_t columns) const {
  return (packed_depth(depth) + (uses_amx() ? 1 : 0)) * simd_->padded(columns);
}

bool Microkernel::is_read_by_amx(const Matrix& matrix) const {
  const bool has_type = form_ == AmxBf16
                            ? matrix.dtype == DType::Float32 || matrix.dtype == DType::BFloat16
                            : matrix.dtype == DType::Float32 && matrix.rounding == DType::Undefined;
  return has_type && (matrix.block.row_stride == 1 || matrix.block.column_stride == 1);
}

Matrix Microkernel::load(const Matrix& matrix, float* values) const {
  const Block& block = matrix.block;
  simd_->load_block(matrix.dtype, matrix.data, block, values, block.columns);
  simd_->round_run(values, block.rows * block.columns, matrix.rounding);
  return Matrix::of_floats(values, block.rows, block.columns, block.columns);
}

void Microkernel::pack_a(const Matrix& matrix, float* packed, int64_t pitch) const {
  const int64_t rows = matrix.block.rows, depth = matrix.block.columns;
  if (is_read_by_amx(matrix))
    return simd_->amx.pack_a(matrix.dtype, matrix.data, matrix.block, terms(), packed, pitch);
  for (int64_t i = 0; i * kStagedLines < rows; ++i) {
    for (int64_t k = 0; k * kStagedDepth < depth; ++k) {
      alignas(64) float values[kStagedLines * kStagedDepth];
      const Range lines = Range{0, rows}.piece(i, kStagedLines);
      const Matrix part = load(matrix.part(lines, Range{0, depth}.piece(k, kStagedDepth)), values);
      simd_->amx.pack_a(part.dtype, values, part.block, terms(),
                        packed + lines.first * pitch + packed_depth(k * kStagedDepth), pitch);
    }
  }
}

void Microkernel::set_a(const Matrix& matrix, float* scratch, MicrokernelArgs& job) const {
  const auto [rows, depth, row_stride, depth_stride] = matrix.block;
  const auto use = [&](const void* data, int64_t down, int64_t along) {
    job.a = static_cast<const float*>(data);
    job.a_row_stride = down;
    job.a_depth_stride = along;
  };
  job.m = rows;
  job.k = depth;
  // Row-major bf16 already has the layout of pairs along K that the bf16 forms read.
  const bool is_paired =
      is_narrow() && matrix.dtype == DType::BFloat16 && depth_stride == 1 && depth % kr() == 0;
  const auto lies_on = [&, stride = row_stride](int64_t bytes) {
    return (reinterpret_cast<intptr_t>(matrix.data) | 2 * stride) % bytes == 0;
  };
  if (uses_amx()) {
    // Rows that lie a multiple of 2 KiB apart would crowd into few cache sets.
    if (is_paired && lies_on(64) && rows % Amx::kSide == 0 && row_stride % 1024 != 0)
      return use(matrix.data, row_stride / 2, 1);
    pack_a(matrix, scratch, a_pitch(depth));
    return use(scratch, a_pitch(depth), 1);
  }
  constexpr int64_t kNear = 96;  // Strides along K up to this still use most of each cache line.
  const bool is_plain = matrix.dtype == DType::Float32 && matrix.rounding == DType::Undefined;
  if (form_ == Fma) {
    if (is_plain && (matrix.is_cached || std::abs(depth_stride) <= kNear))
      return use(matrix.data, row_stride, depth_stride);
    // Even a transposed A is copied to row-major, so that a register tile's rows take few cache
    // lines.
    return use(load(matrix, scratch).data, depth, 1);
  }
  if (is_paired && lies_on(4)) return use(matrix.data, row_stride / 2, 1);
  if (row_stride == 1) {
    simd_->load_pairs(matrix.dtype, matrix.data, matrix.transposed().block, scratch, rows);
    return use(scratch, 1, rows);
  }
  const Matrix floats = is_plain && depth_stride == 1 ? matrix : load(matrix, scratch);
  const int64_t pairs = packed_depth(depth);
  for (int64_t row = 0; row < rows; ++row) {
    simd_->store_run(static_cast<const float*>(floats.data) + row * floats.block.row_stride, depth,
                     DType::BFloat16, scratch + row * pairs);
    std::memset(advance(scratch + row * pairs, depth, 2), 0, depth % 2 * 2);
  }
  use(scratch, pairs, 1);
}

void Microkernel::pack_b(const Matrix& matrix, int64_t first, int64_t depth, float* packed) const {
  const Block& block = matrix.block;
  const Range all_rows{0, block.rows}, all_columns{0, block.columns};
  if (uses_amx() && is_read_by_amx(matrix)) {
    return simd_->amx.pack_b(matrix.dtype, matrix.data, block, terms(),
                             packed + packed_depth(first) * Amx::kSide, b_size(depth, Amx::kSide));
  }
  // B is read in its memory order, which the hardware prefetcher can follow.
  const int64_t rows_at_once = uses_amx() ? kStagedDepth
                               : block.column_stride == 1 && block.columns > simd_->panel_columns
                                   ? 8
                                   : block.rows;
  const int64_t panel_columns = uses_amx() ? kStagedLines : simd_->panel_columns;
  for (int64_t down = 0; down * rows_at_once < block.rows; ++down) {
    const Range rows = all_rows.piece(down, rows_at_once);
    for (int64_t across = 0; across * panel_columns < block.columns; ++across) {
      const Range columns = all_columns.piece(across, panel_columns);
      const Matrix part = matrix.part(rows, columns);
      float* const start = packed + b_size(depth, columns.first);
      if (uses_amx()) {
        alignas(64) float values[kStagedLines * kStagedDepth];
        pack_b(load(part, values), first + rows.first, depth, start);
        continue;
      }
      const int64_t width = simd_->padded(columns.count), size = packed_depth(rows.count) * width;
      float* const panel = start + packed_depth(first + rows.first) * width;
      if (width != columns.count) std::fill_n(panel, size, 0.0F);
      (form_ == Bf16Dot ? simd_->load_pairs : simd_->load_block)(part.dtype, part.data, part.block,
                                                                 panel, width);
      if (form_ == Fma && part.rounding != DType::Undefined)
        simd_->round_run(panel, size, part.rounding);
    }
  }
}

void Microkernel::set_b(const float* packed, int64_t depth, MicrokernelArgs& job) const {
  job.b = packed;
  job.b_depth = packed_depth(depth);
  job.ldb = uses_amx() ? b_size(depth, Amx::kSide) : 0;
}

void Microkernel::multiply(const MicrokernelArgs& job) const {
  if (uses_amx()) return simd_->amx.multiply(job, terms());
  if (form_ == Fma) return simd_->multiply(job);
  MicrokernelArgs in_pairs = job;
  in_pairs.k = packed_depth(job.k);
  simd_->multiply_pairs(in_pairs);
}

}  // namespace onnxgrad::cpu
