// Type conversion and packing: copies 2-D blocks of any type and strides to rows of float32 or of
// bf16 pairs, and converts floats back to a stored type. GEMM packing and the loads and stores of
// expressions are built on it.
#include "core/convert.hpp"
#include "cpu/simd/targets.hpp"

#define HWY_TARGET_INCLUDE "cpu/simd/blocks.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/narrow-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace onnxgrad::cpu::HWY_NAMESPACE {

/// Copies contiguous rows. `read(address, count)` converts one vector of them to floats.
template <class Stored, class Read>
HWY_INLINE void load_rows(const void* source, const Block& block, float* values, int64_t pitch,
                          const Read& read) {
  const auto* row = static_cast<const Stored*>(source);
  const Block gapless{block.rows, block.columns, block.row_stride, 1};
  const auto [rows, columns, stride, unit] = pitch == block.columns ? gapless.joined() : gapless;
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

/// Loads a block whose rows are contiguous. Returns false if there is no vector code for the type.
bool load_contiguous(DType dtype, const void* source, const Block& block, float* values,
                     int64_t pitch) {
  if (dtype == DType::Float32) {
    load_rows<float>(source, block, values, pitch,
                     [](const float* at, int64_t count)
                         ONNXGRAD_LAMBDA { return load(at, count); });
  } else if (dtype == DType::Bool) {
    load_rows<uint8_t>(source, block, values, pitch,
                       [](const uint8_t* at, int64_t count) ONNXGRAD_LAMBDA {
                         return hn::Min(hn::ConvertTo(kFloats, load_bytes(at, count)), splat(1));
                       });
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
    load_rows<uint8_t>(source, block, values, pitch,
                       [&](const uint8_t* at, int64_t count)
                           ONNXGRAD_LAMBDA { return decode(format, load_bytes(at, count)); });
  } else {
    return false;
  }
  return true;
}

/// Loads a block whose columns are contiguous, by transposing squares in registers. `read(column,
/// row, count)` gives `count` elements of a column, from `row` on.
template <class Read>
HWY_INLINE void load_columns(int64_t rows, int64_t columns, float* values, int64_t pitch,
                             const Read& read) {
  each_vector(columns, [&](int64_t column, int64_t width) ONNXGRAD_LAMBDA {
    each_vector(rows, [&](int64_t row, int64_t height) ONNXGRAD_LAMBDA {
      transpose_square(
          [&](int i)
              ONNXGRAD_LAMBDA { return i < width ? read(column + i, row, height) : splat(0); },
          [&](int i, Vector line) ONNXGRAD_LAMBDA {
            if (i < height) store(line, values + (row + i) * pitch + column, width);
          });
    });
  });
}

/// Transposes 2 to 4 columns, such as an image's colour planes, into contiguous rows. There must be
/// at least kLanes rows.
void interleave(const float* source, int64_t stride, int64_t rows, int64_t columns, float* values) {
  for (int64_t done = 0; done < rows; done += kLanes) {
    const int64_t row = std::min(done, rows - kLanes);
    const auto column = [&](int i) ONNXGRAD_LAMBDA { return load(source + i * stride + row); };
    float* const target = values + row * columns;
    if (columns == 2) {
      hn::StoreInterleaved2(column(0), column(1), kFloats, target);
    } else if (columns == 3) {
      hn::StoreInterleaved3(column(0), column(1), column(2), kFloats, target);
    } else {
      hn::StoreInterleaved4(column(0), column(1), column(2), column(3), kFloats, target);
    }
  }
}

void transpose(const float* source, int64_t stride, int64_t rows, int64_t columns, float* values,
               int64_t pitch) {
  if (columns > 1 && columns <= 4 && pitch == columns && rows >= kLanes)
    return interleave(source, stride, rows, columns, values);
  load_columns(rows, columns, values, pitch,
               [&](int64_t column, int64_t row, int64_t count)
                   ONNXGRAD_LAMBDA { return load(source + column * stride + row, count); });
}

void load_block(DType dtype, const void* source, const Block& block, float* values, int64_t pitch);

void load_transposed(DType dtype, const void* source, const Block& block, float* values,
                     int64_t pitch) {
  if (dtype == DType::Float32) {
    return transpose(static_cast<const float*>(source), block.column_stride, block.rows,
                     block.columns, values, pitch);
  }
  constexpr int64_t kColumns = 16, kDepth = 128;
  for (int64_t column = 0; column < block.columns; column += kColumns) {
    const int64_t columns = std::min(block.columns - column, kColumns);
    for (int64_t row = 0; row < block.rows; row += kDepth) {
      HWY_ALIGN float converted[kColumns * kDepth];
      const int64_t rows = std::min(block.rows - row, kDepth);
      load_block(dtype, advance(source, column * block.column_stride + row, size_of(dtype)),
                 {columns, rows, block.column_stride, 1}, converted, kDepth);
      transpose(converted, kDepth, rows, columns, values + row * pitch + column, pitch);
    }
  }
}

/// target[i] = source[i * stride]. Strides 2 and 4 are made constants, so that the compiler
/// vectorizes them.
template <class T>
void close_gaps(const T* HWY_RESTRICT source, int64_t stride, int64_t count,
                T* HWY_RESTRICT target) {
  const auto copy = [&](auto step) ONNXGRAD_LAMBDA {
    for (int64_t i = 0; i < count; ++i) target[i] = source[i * step];
  };
  if (stride == 2) return copy(std::integral_constant<int64_t, 2>());
  stride == 4 ? copy(std::integral_constant<int64_t, 4>()) : copy(stride);
}

/// Loads one strided row. Narrow floats are first gathered in their stored type, so that they can
/// be converted in whole vectors.
void load_spaced(DType dtype, const void* source, int64_t stride, int64_t count, float* values) {
  if (dtype == DType::Float32)
    return close_gaps(static_cast<const float*>(source), stride, count, values);
  const size_t size = size_of(dtype);
  if (!is_narrow(dtype)) return load_elements(dtype, source, stride, count, values);
  constexpr int64_t kPiece = 256;
  for (int64_t done = 0; done < count; done += kPiece) {
    HWY_ALIGN uint16_t stored[kPiece];
    const int64_t length = std::min(count - done, kPiece);
    const void* start = advance(source, done * stride, size);
    size == 2 ? close_gaps(static_cast<const uint16_t*>(start), stride, length, stored)
              : close_gaps(static_cast<const uint8_t*>(start), stride, length,
                           reinterpret_cast<uint8_t*>(stored));
    if (!load_contiguous(dtype, stored, {1, length, 0, 1}, values + done, 0))
      load_elements(dtype, stored, 1, length, values + done);
  }
}

void load_block(DType dtype, const void* source, const Block& block, float* values, int64_t pitch) {
  // With few rows, most of each square that is transposed would be padding.
  const bool is_flat = 4 * block.rows <= kLanes && block.columns >= kLanes;
  if (block.column_stride == 1 || block.columns == 1) {
    if (load_contiguous(dtype, source, block, values, pitch)) return;
  } else if (block.row_stride == 1 && block.rows > 1 && !is_flat &&
             (block.column_stride != 0 ||
              (block.columns <= 4 && pitch == block.columns && dtype == DType::Float32))) {
    return load_transposed(dtype, source, block, values, pitch);
  }
  const size_t size = size_of(dtype);
  for (int64_t row = 0; row < block.rows; ++row, values += pitch) {
    const void* start = advance(source, row * block.row_stride, size);
    if (block.column_stride != 0) {
      load_spaced(dtype, start, block.column_stride, block.columns, values);
      continue;
    }
    float element = 0;
    if (dtype == DType::Float32) {
      element = *static_cast<const float*>(start);
    } else if (!load_contiguous(dtype, start, {1, 1, 0, 1}, &element, 0)) {
      load_elements(dtype, start, 1, 1, &element);
    }
    each_vector(block.columns, [&](int64_t i, int64_t count)
                                   ONNXGRAD_LAMBDA { store(splat(element), values + i, count); });
  }
}

template <bool kHasInstruction>
void store_bfloat16(const float* values, int64_t count, uint16_t* target) {
  each_vector(count, [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
    const Vector x = load(values + i, lanes);
#if HWY_TARGET == HWY_AVX3
    // vcvtneps2bf16 flushes denormals, which a copy must keep, so it is used only on vectors that
    // have none.
    const __m512i pattern = words_of(x).raw;
    const __mmask16 is_tiny = _mm512_testn_epi32_mask(pattern, bits(0x7F800000).raw);
    if (kHasInstruction &&
        HWY_LIKELY(_mm512_mask_test_epi32_mask(is_tiny, pattern, bits(0x7FFFFF).raw) == 0)) {
      Halves halves;
      asm("vcvtneps2bf16 %1, %0" : "=v"(halves.raw) : "v"(x.raw));
      return store_part(halves, kHalves, target + i, lanes);
    }
#endif
    store_part(to_bfloat16(x), kHalves, target + i, lanes);
  });
}

template <bool kHasInstruction>
void store_run(const float* values, int64_t count, DType dtype, void* target) {
  if (dtype == DType::Float32) {
    each_vector(count, [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
      store(load(values + i, lanes), static_cast<float*>(target) + i, lanes);
    });
  } else if (dtype == DType::Bool) {
    each_vector(count, [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
      const Vector truth = hn::IfThenZeroElse(hn::Eq(load(values + i, lanes), splat(0)), splat(1));
      store_bytes(hn::ConvertTo(kIntegers, truth), static_cast<uint8_t*>(target) + i, lanes);
    });
  } else if (dtype == DType::BFloat16) {
    store_bfloat16<kHasInstruction>(values, count, static_cast<uint16_t*>(target));
  } else if (dtype == DType::Float16) {
    each_vector(count, [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
      store_part(to_float16(load(values + i, lanes)), kHalves, static_cast<uint16_t*>(target) + i,
                 lanes);
    });
  } else if (is_float8(dtype)) {
    const NarrowFormat format = format_of(dtype);
    each_vector(count, [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
      store_bytes(encode(format, load(values + i, lanes)), static_cast<uint8_t*>(target) + i,
                  lanes);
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

#if HWY_TARGET == HWY_AVX3
template <class Stored>
void load_pairs_of(const Stored* source, const Block& block, float* pairs, int64_t pitch) {
  const auto [rows, columns, row_stride, column_stride] = block;
  if (column_stride != 1) {
    const auto read = [&, rows = rows, stride = column_stride](int64_t column, int64_t pair,
                                                               int64_t /*count*/) ONNXGRAD_LAMBDA {
      const Stored* at = source + column * stride + 2 * pair;
      const int64_t left = rows - 2 * pair;
      return Vector{_mm512_castsi512_ps(left >= 2 * kLanes
                                            ? halves_of(at, kLanes, at + kLanes, kLanes)
                                            : halves_of(at, std::min(left, kLanes), at + kLanes,
                                                        std::max<int64_t>(left - kLanes, 0)))};
    };
    return load_columns((rows + 1) / 2, columns, pairs, pitch, read);
  }
  for (int64_t row = 0; row < rows; row += 2, source += 2 * row_stride, pairs += pitch) {
    const Stored* second = source + row_stride;
    const bool is_alone = row + 1 == rows;
    each_vector(columns, [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
      store(pairs_of(source + i, lanes, second + i, is_alone ? 0 : lanes), pairs + i, lanes);
    });
  }
}
#endif

template <bool kHasInstruction>
void load_pairs(DType dtype, const void* source, const Block& block, float* pairs, int64_t pitch) {
#if HWY_TARGET == HWY_AVX3
  if (kHasInstruction && (block.column_stride == 1 || block.row_stride == 1)) {
    if (dtype == DType::Float32)
      return load_pairs_of(static_cast<const float*>(source), block, pairs, pitch);
    if (dtype == DType::BFloat16)
      return load_pairs_of(static_cast<const uint16_t*>(source), block, pairs, pitch);
  }
#endif
  constexpr int64_t kRows = 32, kColumns = 64;
  for (int64_t row = 0; row < block.rows; row += kRows) {
    for (int64_t column = 0; column < block.columns; column += kColumns) {
      HWY_ALIGN float values[kRows * kColumns];
      const Block part{std::min(block.rows - row, kRows),
                       std::min(block.columns - column, kColumns), block.row_stride,
                       block.column_stride};
      load_block(
          dtype,
          advance(source, row * part.row_stride + column * part.column_stride, size_of(dtype)),
          part, values, kColumns);
      for (int64_t first = 0; first < part.rows; first += 2) {
        each_vector(part.columns, [&](int64_t i, int64_t lanes) ONNXGRAD_LAMBDA {
          const float* at = values + first * kColumns + i;
          const auto low =
              hn::ShiftRight<16>(hn::BitCast(kWords, nearest_bfloat16(load(at, lanes))));
          const Vector high =
              first + 1 < part.rows ? nearest_bfloat16(load(at + kColumns, lanes)) : splat(0);
          store(hn::Or(hn::BitCast(kFloats, low), high),
                pairs + (row + first) / 2 * pitch + column + i, lanes);
        });
      }
    }
  }
}

void fill_blocks(Simd& simd) {
  simd.round_run = round_run;
  simd.load_pairs = simd.converts_bfloat16 ? load_pairs<true> : load_pairs<false>;
  simd.load_block = load_block;
  simd.store_run = simd.converts_bfloat16 ? store_run<true> : store_run<false>;
}

}  // namespace onnxgrad::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
const onnxgrad::cpu::Fillers onnxgrad::cpu::kBlocks = ONNXGRAD_FOR_EACH_ISA(fill_blocks);
#endif
