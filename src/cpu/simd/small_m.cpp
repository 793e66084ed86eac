// The inner loops of the small-M GEMM, C[M, N] += A[M, K] * B[K, N], which reads B from memory once
// and does not pack it. If B's rows are contiguous, scaled rows of B are added to C (add_rows). If
// its columns are, each element of C is a dot product (add_columns).
#include "cpu/simd/targets.hpp"

#define HWY_TARGET_INCLUDE "cpu/simd/small_m.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/narrow-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace onnxgrad::cpu::HWY_NAMESPACE {

/// The loops issue one prefetch for this many contiguous elements of B.
constexpr int64_t kStride = 16;

/// Reads B as floats with the precision of kSeen. B is stored in that type, or as float32 that must
/// be rounded to it.
template <class Element, DType kSeen>
struct Reader {
  using Stored = Element;

  HWY_INLINE static Vector read(const Stored* source, int64_t count) {
    if constexpr (kSeen == DType::Float32) {
      return load(source, count);
    } else if constexpr (std::is_same_v<Stored, float>) {
      const Vector x = load(source, count);
      return kSeen == DType::Float16 ? nearest_float16(x) : nearest_bfloat16(x);
    } else {
      const Halves x = load_part(kHalves, source, count);
      return kSeen == DType::Float16 ? from_float16(x) : from_bfloat16(x);
    }
  }
};

/// Prefetches the element `distance` after `line` into the L2 cache.
template <class Stored>
HWY_INLINE void ask_for(const Stored* line, int64_t distance) {
  Prefetcher::fetch(reinterpret_cast<uintptr_t>(line) + distance * sizeof(Stored),
                    Prefetcher::ToL2);
}

/// Adds the contribution of kLines rows of B, from k = `first` on. A few vectors of each stay in
/// registers while all rows of A and C go by.
template <class Read, int kLines>
HWY_INLINE void add_lines(const SmallMArgs& job, int64_t first) {
  const int64_t pitch = job.ldb, columns = job.n, rows = job.m;
  const int64_t lda = job.k, ldc = job.ldc;
  const auto* const b = static_cast<const typename Read::Stored*>(job.b) + first * pitch;
  const float* const a = job.a + first;
  float* const c = job.c;
  const auto add = [&]<int kVectors>(int64_t column, int64_t count) ONNXGRAD_LAMBDA {
    Vector held[kLines][kVectors];
#pragma GCC unroll 6
    for (int line = 0; line < kLines; ++line) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const auto* source = b + line * pitch + column + v * kLanes;
        if (v * kLanes % kStride == 0) ask_for(source, kLines * pitch);
        held[line][v] = Read::read(source, count);
      }
    }
    const float* factors = a;
    float* target = c + column;
    for (int64_t row = 0; row < rows; ++row, factors += lda, target += ldc) {
      Vector sums[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[v] = hn::Mul(splat(factors[0]), held[0][v]);
#pragma GCC unroll 6
      for (int line = 1; line < kLines; ++line) {
        const Vector factor = splat(factors[line]);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) multiply_add(factor, held[line][v], sums[v]);
      }
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        store(hn::Add(sums[v], load(target + v * kLanes)), target + v * kLanes);
    }
  };
  constexpr int kVectors = kLanes == 4 ? 4 : 2;
  int64_t column = 0;
  for (; column + kVectors * kLanes <= columns; column += kVectors * kLanes)
    add.template operator()<kVectors>(column, kLanes);
  for (; column < columns; column += kLanes)
    add.template operator()<1>(column, std::min(columns - column, kLanes));
}

template <class Read>
void add_rows(const SmallMArgs& job) {
  constexpr int kLines = 6;
  int64_t first = 0;
  for (; first + kLines <= job.k; first += kLines) add_lines<Read, kLines>(job, first);
  for (; first < job.k; ++first) add_lines<Read, 1>(job, first);
}

/// totals[i] += the sum of the lanes of vectors[i], for four vectors.
template <class D>
HWY_INLINE void add_totals(D d, const hn::Vec<D> (&vectors)[4], float* totals) {
#if HWY_TARGET == HWY_SCALAR
  for (int i = 0; i < 4; ++i) totals[i] += hn::GetLane(hn::SumOfLanes(d, vectors[i]));
#else
  if constexpr (hn::MaxLanes(D()) > 4) {
    const hn::Half<D> half;
    hn::Vec<hn::Half<D> > halves[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i)
      halves[i] = hn::Add(hn::LowerHalf(half, vectors[i]), hn::UpperHalf(half, vectors[i]));
    add_totals(half, halves, totals);
  } else {
    const auto in_pairs = [&](hn::Vec<D> x, hn::Vec<D> y) ONNXGRAD_LAMBDA {
      return hn::Add(hn::ConcatEven(d, y, x), hn::ConcatOdd(d, y, x));
    };
    const auto sums = in_pairs(in_pairs(vectors[0], vectors[1]), in_pairs(vectors[2], vectors[3]));
    hn::StoreU(hn::Add(sums, hn::LoadU(d, totals)), d, totals);
  }
#endif
}

constexpr int kDotRows = kHasManyRegisters ? 6 : 3, kDotColumns = 4;

/// Computes kRows x kDotColumns dot products over K. While it reads column i, it prefetches
/// `distances[i]` elements further on.
template <class Read, int kRows>
HWY_NOINLINE void add_dots(const SmallMArgs& job, int64_t first_row, int64_t first_column,
                           const int64_t* distances) {
  const int64_t depth = job.k;
  const float* const a = job.a + first_row * depth;
  const typename Read::Stored* columns[kDotColumns];
  Vector sums[kRows][kDotColumns];
#pragma GCC unroll 4
  for (int i = 0; i < kDotColumns; ++i) {
    columns[i] = static_cast<const typename Read::Stored*>(job.b) +
                 std::min(first_column + i, job.n - 1) * job.ldb;
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) sums[row][i] = splat(0);
  }
  const auto step = [&](int64_t at, int64_t count) ONNXGRAD_LAMBDA {
    Vector rows[kRows];
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) rows[row] = load(a + row * depth + at, count);
#pragma GCC unroll 4
    for (int i = 0; i < kDotColumns; ++i) {
      const Vector column = Read::read(columns[i] + at, count);
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) multiply_add(rows[row], column, sums[row][i]);
    }
  };
  int64_t at = 0;
  for (; at + kStride <= depth; at += kStride) {
#pragma GCC unroll 4
    for (int i = 0; i < kDotColumns; ++i) ask_for(columns[i] + at, distances[i]);
#pragma GCC unroll 2
    for (int64_t part = 0; part < kStride; part += kLanes) step(at + part, kLanes);
  }
  for (; at < depth; at += kLanes) step(at, std::min(depth - at, kLanes));
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row)
    add_totals(kFloats, sums[row], job.c + (first_row + row) * job.ldc + first_column);
}

template <class Read>
void add_columns(const SmallMArgs& job) {
  constexpr auto kTiles = []<int... kLess>(std::integer_sequence<int, kLess...>) {
    return std::array{add_dots<Read, kLess + 1>...};
  }
  (std::make_integer_sequence<int, kDotRows>());
  const int64_t passes = (job.m + kDotRows - 1) / kDotRows;
  const int64_t fewest = job.m / passes, longer = job.m % passes;
  for (int64_t column = 0; column < job.n; column += kDotColumns) {
    for (int64_t pass = 0, row = 0; pass < passes; ++pass) {
      // Prefetching the next columns is divided among the passes over these ones.
      int64_t distances[kDotColumns];
      for (int i = 0; i < kDotColumns; ++i) {
        const bool is_due = i * passes / kDotColumns == pass;
        distances[i] = is_due ? kDotColumns * job.ldb : 0;
      }
      const int64_t rows = fewest + (pass < longer ? 1 : 0);
      kTiles[rows - 1](job, row, column, distances);
      row += rows;
    }
  }
}

void small_m_gemm(const SmallMArgs& job) {
  const auto add = [&]<class Read>(Read /*reader*/) {
    job.is_transposed ? add_columns<Read>(job) : add_rows<Read>(job);
  };
  if (job.dtype == DType::BFloat16) return add(Reader<uint16_t, DType::BFloat16>());
  if (job.dtype == DType::Float16) return add(Reader<uint16_t, DType::Float16>());
  if (job.rounding == DType::BFloat16) return add(Reader<float, DType::BFloat16>());
  if (job.rounding == DType::Float16) return add(Reader<float, DType::Float16>());
  add(Reader<float, DType::Float32>());
}

void fill_small_m(Simd& simd) { simd.small_m_gemm = small_m_gemm; }

}  // namespace onnxgrad::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
const onnxgrad::cpu::Fillers onnxgrad::cpu::kSmallM = ONNXGRAD_FOR_EACH_ISA(fill_small_m);
#endif
