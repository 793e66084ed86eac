// Moving blocks between any stored type and strides, and gapless floats.
#include "core/convert.hpp"
#include "cpu/simd/targets.hpp"

#define HWY_TARGET_INCLUDE "cpu/simd/blocks.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/narrow-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace onnxgrad::cpu::HWY_NAMESPACE {

constexpr hn::Rebind<uint8_t, Floats> kBytes;

template <class Stored, class Read>
HWY_INLINE void load_rows(const void* source, const Block& block, float* values, int64_t pitch,
                          const Read& read) {
  const auto* row = static_cast<const Stored*>(source);
  const auto [rows, columns, stride, unit] = block;
  for (int64_t done = 0; done < rows; ++done, row += stride, values += pitch) {
    if (columns < kLanes) {
      if constexpr (std::is_same_v<Stored, float>) {
        copy_few(row, columns, values);
      } else {
        store(read(row, columns), values, columns);
      }
      continue;
    }
    // The last vector overlaps the one before, which is cheaper than a partial one.
    const int64_t last = columns - kLanes;
    for (int64_t i = 0; i < last; i += kLanes) store(read(row + i, kLanes), values + i);
    store(read(row + last, kLanes), values + last);
  }
}

/// For rows without gaps. Returns false if there is no vector code for the type.
bool load_gapless(DType dtype, const void* source, const Block& block, float* values,
                  int64_t pitch) {
  if (dtype == DType::Float32) {
    load_rows<float>(source, block, values, pitch,
                     [](const float* at, int64_t count)
                         ONNXGRAD_LAMBDA { return load(at, count); });
  } else if (dtype == DType::Bool) {
    load_rows<uint8_t>(source, block, values, pitch,
                       [](const uint8_t* at, int64_t count)
                           ONNXGRAD_LAMBDA { return hn::Min(load_bytes(at, count), splat(1)); });
  } else if (dtype == DType::BFloat16) {
    load_rows<uint16_t>(source, block, values, pitch,
                        [](const uint16_t* at, int64_t count) ONNXGRAD_LAMBDA {
                          return from_bfloat16(load_part(kHalves, at, count));
                        });
  } else if (dtype == DType::Float16) {
    load_rows<uint16_t>(source, block, values, pitch,
                        [](const uint16_t* at, int64_t count) ONNXGRAD_LAMBDA {
                          return from_float16(load_part(kHalves, at, count));
                        });
  } else if (is_float8(dtype)) {
    const NarrowFormat format = format_of(dtype);
    load_rows<uint8_t>(
        source, block, values, pitch, [&](const uint8_t* at, int64_t count) ONNXGRAD_LAMBDA {
          return decode(format, hn::PromoteTo(kIntegers, load_part(kBytes, at, count)));
        });
  } else {
    return false;
  }
  return true;
}

/// `values[row * pitch + column] = source[column * stride + row]`, for a few columns.
void transpose(const float* source, int64_t stride, int64_t rows, int64_t columns, float* values,
               int64_t pitch) {
  int64_t row = 0;
#if HWY_TARGET != HWY_SCALAR
  const hn::FixedTag<float, 4> four;
  for (; row + 4 <= rows; row += 4) {
    int64_t column = 0;
    for (; column + 4 <= columns; column += 4) {
      const float* from = source + column * stride + row;
      float* to = values + row * pitch + column;
      const auto a = hn::LoadU(four, from), b = hn::LoadU(four, from + stride);
      const auto c = hn::LoadU(four, from + 2 * stride), d = hn::LoadU(four, from + 3 * stride);
      const auto ac_low = hn::InterleaveLower(four, a, c),
                 ac_high = hn::InterleaveUpper(four, a, c);
      const auto bd_low = hn::InterleaveLower(four, b, d),
                 bd_high = hn::InterleaveUpper(four, b, d);
      hn::StoreU(hn::InterleaveLower(four, ac_low, bd_low), four, to);
      hn::StoreU(hn::InterleaveUpper(four, ac_low, bd_low), four, to + pitch);
      hn::StoreU(hn::InterleaveLower(four, ac_high, bd_high), four, to + 2 * pitch);
      hn::StoreU(hn::InterleaveUpper(four, ac_high, bd_high), four, to + 3 * pitch);
    }
    for (; column < columns; ++column) {
      for (int64_t i = row; i < row + 4; ++i)
        values[i * pitch + column] = source[column * stride + i];
    }
  }
#endif
  for (; row < rows; ++row) {
    for (int64_t i = 0; i < columns; ++i) values[row * pitch + i] = source[i * stride + row];
  }
}

void load_block(DType dtype, const void* source, const Block& block, float* values, int64_t pitch);

/// For columns without gaps. Sixteen at a time fill whole cache lines of the result.
void load_transposed(DType dtype, const void* source, const Block& block, float* values,
                     int64_t pitch) {
  constexpr int64_t kColumns = 16;
  constexpr int64_t kDepth = 128;
  const size_t size = size_of(dtype);
  for (int64_t column = 0; column < block.columns; column += kColumns) {
    const int64_t columns = std::min(block.columns - column, kColumns);
    const void* start = advance(source, column * block.column_stride, size);
    if (dtype == DType::Float32) {
      transpose(static_cast<const float*>(start), block.column_stride, block.rows, columns,
                values + column, pitch);
      continue;
    }
    for (int64_t row = 0; row < block.rows; row += kDepth) {
      HWY_ALIGN float converted[kColumns * kDepth];
      const int64_t rows = std::min(block.rows - row, kDepth);
      load_block(dtype, advance(start, row, size), {columns, rows, block.column_stride, 1},
                 converted, kDepth);
      transpose(converted, kDepth, rows, columns, values + row * pitch + column, pitch);
    }
  }
}

void load_block(DType dtype, const void* source, const Block& block, float* values, int64_t pitch) {
  if (block.column_stride == 1 || block.columns == 1) {
    if (load_gapless(dtype, source, block, values, pitch)) return;
  } else if (block.row_stride == 1 && block.column_stride != 0 && block.rows > 1) {
    return load_transposed(dtype, source, block, values, pitch);
  }
  const size_t size = size_of(dtype);
  for (int64_t row = 0; row < block.rows; ++row, values += pitch) {
    const void* start = advance(source, row * block.row_stride, size);
    if (block.column_stride != 0) {
      load_elements(dtype, start, block.column_stride, block.columns, values);
      continue;
    }
    float element = 0;
    if (dtype == DType::Float32) {
      element = *static_cast<const float*>(start);
    } else {
      load_elements(dtype, start, 1, 1, &element);
    }
    each_vector(block.columns, [&](int64_t i, int64_t count)
                                   ONNXGRAD_LAMBDA { store(splat(element), values + i, count); });
  }
}

void store_run(const float* values, int64_t count, DType dtype, void* target) {
  if (dtype == DType::Float32) {
    each_vector(count, [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
      store(load(values + i, lanes), static_cast<float*>(target) + i, lanes);
    });
  } else if (dtype == DType::Bool) {
    each_vector(count, [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
      const Vector truth = hn::IfThenZeroElse(hn::Eq(load(values + i, lanes), splat(0)), splat(1));
      store_bytes(truth, static_cast<uint8_t*>(target) + i, lanes);
    });
  } else if (dtype == DType::BFloat16) {
    each_vector(count, [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
      store_part(to_bfloat16(load(values + i, lanes)), kHalves, static_cast<uint16_t*>(target) + i,
                 lanes);
    });
  } else if (dtype == DType::Float16) {
    each_vector(count, [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
      store_part(to_float16(load(values + i, lanes)), kHalves, static_cast<uint16_t*>(target) + i,
                 lanes);
    });
  } else if (is_float8(dtype)) {
    const NarrowFormat format = format_of(dtype);
    each_vector(count, [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
      store_part(hn::DemoteTo(kBytes, encode(format, load(values + i, lanes))), kBytes,
                 static_cast<uint8_t*>(target) + i, lanes);
    });
  } else {
    store_elements(values, count, dtype, target, 1);
  }
}

void round_run(float* values, int64_t count, DType dtype) {
  if (dtype == DType::Undefined) return;
  each_vector(count, [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
    const Vector x = load(values + i, lanes);
    store(dtype == DType::Float16 ? nearest_float16(x) : nearest_bfloat16(x), values + i, lanes);
  });
}

void pair_rows(const float* values, int64_t rows, int64_t columns, float* pairs) {
  for (int64_t row = 0; row < rows; row += 2, values += 2 * columns, pairs += columns) {
    each_vector(columns, [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
      const auto low = hn::ShiftRight<16>(hn::BitCast(kWords, load(values + i, lanes)));
      const Vector high = row + 1 < rows ? load(values + columns + i, lanes) : splat(0);
      store(hn::Or(hn::BitCast(kFloats, low), high), pairs + i, lanes);
    });
  }
}

void fill_blocks(Simd& simd) {
  simd.round_run = round_run;
  simd.pair_rows = pair_rows;
  simd.load_block = load_block;
  simd.store_run = store_run;
}

}  // namespace onnxgrad::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
const onnxgrad::cpu::Fillers onnxgrad::cpu::kBlocks = ONNXGRAD_FOR_EACH_ISA(fill_blocks);
#endif
