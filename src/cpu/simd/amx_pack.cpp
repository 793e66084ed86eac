// Packs GEMM operands for the AMX microkernel. Each 32-bit word holds two bf16 along K. "Left" is
// A, packed as [M, K / 32, terms, 16 words], and "right" is B, packed as [N / 16, K / 32, terms, 16
// pairs, 16 columns]. The round_* functions make one bf16 term for each element, and the split_*
// functions make three (bf16x3).
#include "cpu/simd/targets.hpp"

#define HWY_TARGET_INCLUDE "cpu/simd/amx_pack.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/narrow-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace onnxgrad::cpu::HWY_NAMESPACE {

#if HWY_TARGET == HWY_AVX3
static_assert(Amx::kSide == kLanes);
constexpr int64_t kDepth = Amx::kDepth, kTile = kLanes * kLanes;

HWY_INLINE Vector as_vector(__m512i words) { return Vector{_mm512_castsi512_ps(words)}; }

/// Splits `x` into three bf16 that add up to it exactly, each in the upper half of a lane of
/// `terms`. An infinity becomes 1 (with its sign), 0 and itself. That avoids a false inf * 0, since
/// the last term is multiplied only by the other operand's first term, which has that operand's
/// sign and is zero only if it is.
HWY_INLINE void split(Vector x, __m512i* terms) {
  constexpr int kNotFinite = 0x99;  // The vfpclass bits for both NaNs and both infinities.
  const __m512i upper = _mm512_set1_epi32(~0xFFFF), bits = _mm512_castps_si512(x.raw);
  const __mmask16 special = _mm512_fpclass_ps_mask(x.raw, kNotFinite);
  terms[0] = _mm512_mask_and_epi32(_mm512_and_si512(bits, upper), special, bits,
                                   _mm512_castps_si512(splat(-1).raw));
  const __m512 rest = _mm512_sub_ps(x.raw, _mm512_castsi512_ps(terms[0]));
  // The second term is rounded, not truncated, so that the products which the microkernel leaves
  // out have no bias.
  terms[1] = _mm512_maskz_and_epi32(
      _knot_mask16(special), _mm512_add_epi32(_mm512_castps_si512(rest), _mm512_set1_epi32(0x8000)),
      upper);
  terms[2] = _mm512_castps_si512(_mm512_sub_ps(rest, _mm512_castsi512_ps(terms[1])));
}

/// Splits two vectors, and stores three vectors of pairs (first[i], second[i]), one for each term,
/// `spacing` apart.
HWY_INLINE void store_terms(Vector first, Vector second, float* target, int64_t spacing) {
  const __m512i down = _mm512_set4_epi32(0x0F0E, 0x0B0A, 0x0706, 0x0302);
  __m512i low[3], high[3];
  split(first, low);
  split(second, high);
#pragma GCC unroll 3
  for (int term = 0; term < 3; ++term) {
    _mm512_storeu_si512(target + term * spacing,
                        _mm512_mask_shuffle_epi8(high[term], 0x3333333333333333, low[term], down));
  }
}

HWY_INLINE int64_t lanes_of(int64_t count) { return std::clamp<int64_t>(count, 0, kLanes); }

/// Up to 32 contiguous elements as 16 bf16 pairs, zero-padded.
template <class Stored>
HWY_INLINE Vector pairs_along(const Stored* source, int64_t count) {
  if constexpr (sizeof(Stored) == 2)
    return as_vector(
        _mm512_maskz_loadu_epi16(_bzhi_u32(~0U, static_cast<unsigned>(count)), source));
  return as_vector(halves_of(source, lanes_of(count), source + kLanes, lanes_of(count - kLanes)));
}

/// Interleaves rows 2 * pair and 2 * pair + 1 as bf16 pairs. Rows from `depth` on count as zero.
template <class Stored>
HWY_INLINE Vector pairs_down(const Stored* source, int64_t stride, int64_t pair, int64_t depth,
                             int64_t lanes) {
  source += 2 * pair * stride;
  if (2 * pair + 1 < depth) return pairs_of(source, lanes, source + stride, lanes);
  return pairs_of(source, 2 * pair < depth ? lanes : 0, source, 0);
}

template <class Stored>
void round_left(const Stored* source, const Block& block, float* packed, int64_t pitch) {
  const int64_t rows = block.rows, depth = block.columns;
  if (block.column_stride == 1) {
    const int64_t stride = block.row_stride;
    for (int64_t row = 0; row < rows; ++row, source += stride, packed += pitch) {
      each_vector<kDepth>(depth, [&](int64_t k, int64_t count) ONNXGRAD_LAMBDA {
        store(pairs_along(source + k, count), packed + k / 2);
      });
    }
    return;
  }
  const int64_t stride = block.column_stride;
  each_vector<kDepth>(depth, [&](int64_t k, int64_t count) ONNXGRAD_LAMBDA {
    each_vector(rows, [&](int64_t row, int64_t lanes) ONNXGRAD_LAMBDA {
      transpose_square(
          [&](int i) ONNXGRAD_LAMBDA {
            return pairs_down(source + k * stride + row, stride, i, count, lanes);
          },
          [&](int i, Vector line)
              ONNXGRAD_LAMBDA { store(line, packed + (row + i) * pitch + k / 2); });
    });
  });
}

template <class Stored>
void round_right(const Stored* source, const Block& block, float* packed, int64_t pitch) {
  const int64_t depth = block.rows, columns = block.columns;
  if (block.column_stride == 1) {
    const int64_t stride = block.row_stride;
    for (int64_t pair = 0; pair < (depth + kDepth - 1) / kDepth * kLanes; ++pair) {
      float* target = packed + pair * kLanes;
      each_vector(columns, [&](int64_t column, int64_t lanes) ONNXGRAD_LAMBDA {
        store(pairs_down(source + column, stride, pair, depth, lanes), target);
        target += pitch;
      });
    }
    return;
  }
  const int64_t stride = block.column_stride;
  each_vector(columns, [&](int64_t column, int64_t lanes) ONNXGRAD_LAMBDA {
    each_vector<kDepth>(depth, [&](int64_t k, int64_t count) ONNXGRAD_LAMBDA {
      transpose_square(
          [&](int i) ONNXGRAD_LAMBDA {
            return i < lanes ? pairs_along(source + (column + i) * stride + k, count) : splat(0);
          },
          [&](int i, Vector line) ONNXGRAD_LAMBDA { store(line, packed + (k / 2 + i) * kLanes); });
    });
    packed += pitch;
  });
}

// With three terms, element k of a K step is paired with k + 16, not k + 1. A and B agree on
// this, so the sum has the same products.

/// Transposes 16 x 16 floats. Only the first `lines` rows and `lanes` columns are read, and the
/// rest count as zero.
HWY_INLINE void turn(const float* source, int64_t stride, int64_t lines, int64_t lanes,
                     float* turned) {
  const auto write = [&](int i, Vector line) ONNXGRAD_LAMBDA { store(line, turned + i * kLanes); };
  if (lines >= kLanes && lanes == kLanes)
    return transpose_square([&](int i) ONNXGRAD_LAMBDA { return load(source + i * stride); },
                            write);
  transpose_square([&](int i)
                       ONNXGRAD_LAMBDA { return load(source + i * stride, i < lines ? lanes : 0); },
                   write);
}

void split_left(const float* source, const Block& block, float* packed, int64_t pitch) {
  const int64_t rows = block.rows, depth = block.columns;
  if (block.column_stride == 1) {
    for (int64_t row = 0; row < rows; ++row, source += block.row_stride, packed += pitch) {
      each_vector<kDepth>(depth, [&](int64_t k, int64_t count) ONNXGRAD_LAMBDA {
        store_terms(load(source + k, lanes_of(count)),
                    load(source + k + kLanes, lanes_of(count - kLanes)), packed + k / 2 * 3,
                    kLanes);
      });
    }
    return;
  }
  for (int64_t k = 0; k < depth; k += kDepth, packed += 3 * kLanes) {
    for (int64_t row = 0; row < rows; row += kLanes) {
      HWY_ALIGN float turned[2 * kTile];
      turn(source + k * block.column_stride + row, block.column_stride, depth - k,
           lanes_of(rows - row), turned);
      turn(source + (k + kLanes) * block.column_stride + row, block.column_stride,
           depth - k - kLanes, lanes_of(rows - row), turned + kTile);
      for (int64_t i = 0; i < kLanes; ++i) {
        store_terms(load(turned + i * kLanes), load(turned + kTile + i * kLanes),
                    packed + (row + i) * pitch, kLanes);
      }
    }
  }
}

void split_right(const float* source, const Block& block, float* packed, int64_t pitch) {
  const int64_t depth = block.rows, columns = block.columns;
  if (block.column_stride == 1) {
    const int64_t stride = block.row_stride;
    for (int64_t k = 0; k < depth; k += kDepth, packed += 3 * kTile) {
      for (int64_t i = 0; i < kLanes; ++i) {
        const float *first = source + (k + i) * stride, *second = first + kLanes * stride;
        const bool has_first = k + i < depth, has_second = k + i + kLanes < depth;
        float* target = packed + i * kLanes;
        each_vector(columns, [&](int64_t column, int64_t lanes) ONNXGRAD_LAMBDA {
          store_terms(has_first ? load(first + column, lanes) : splat(0),
                      has_second ? load(second + column, lanes) : splat(0), target, kTile);
          target += pitch;
        });
      }
    }
    return;
  }
  for (int64_t column = 0; column < columns; column += kLanes, packed += pitch) {
    const float* lines = source + column * block.column_stride;
    for (int64_t k = 0; k < depth; k += kDepth) {
      HWY_ALIGN float turned[2 * kTile];
      turn(lines + k, block.column_stride, columns - column, lanes_of(depth - k), turned);
      turn(lines + k + kLanes, block.column_stride, columns - column, lanes_of(depth - k - kLanes),
           turned + kTile);
      for (int64_t i = 0; i < kLanes; ++i) {
        store_terms(load(turned + i * kLanes), load(turned + kTile + i * kLanes),
                    packed + (k / 2 * 3 + i) * kLanes, kTile);
      }
    }
  }
}

template <auto kFromHalves, auto kRound, auto kSplit>
void pack(DType dtype, const void* source, const Block& block, int terms, float* packed,
          int64_t pitch) {
  if (dtype == DType::BFloat16)
    return kFromHalves(static_cast<const uint16_t*>(source), block, packed, pitch);
  (terms == 1 ? kRound : kSplit)(static_cast<const float*>(source), block, packed, pitch);
}

void fill_amx_packing(Simd& simd) {
  simd.amx.pack_a = pack<round_left<uint16_t>, round_left<float>, split_left>;
  simd.amx.pack_b = pack<round_right<uint16_t>, round_right<float>, split_right>;
}
#else
void fill_amx_packing(Simd& /*simd*/) {}
#endif

}  // namespace onnxgrad::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
const onnxgrad::cpu::Fillers onnxgrad::cpu::kAmxPacking = ONNXGRAD_FOR_EACH_ISA(fill_amx_packing);
#endif
