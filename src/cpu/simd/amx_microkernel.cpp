// The AMX GEMM microkernel: C[M, N] (+)= A[M, K] * B[K, N], on operands from amx_pack.cpp. It
// computes 32 x 32 of C at a time, in 2 x 2 accumulator tiles. A float32 GEMM is emulated as
// bf16x3: each element is three bf16 terms, and six of the nine products of terms are summed.
#include "core/platform/process.hpp"
#include "cpu/simd/amx.hpp"

#if defined(__x86_64__)
#include <cpuid.h>

#include <algorithm>
#include <cstring>

#include "core/shape.hpp"

namespace onnxgrad::cpu {
namespace {

constexpr int64_t kSide = Amx::kSide, kTile = kSide * kSide;
// Tile registers 0 to 3 accumulate C, 4 and 5 hold A, and 6 and 7 hold B.
constexpr int kFirstLeft = 4, kFirstRight = 6;

// Unlike GCC's intrinsics, these tell the compiler that they touch memory.
template <int kNumber>
void load_tile(const float* source, int64_t pitch) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2"
               :
               : "r"(source), "r"(pitch), "i"(kNumber)
               : "memory");
}
template <int kNumber>
void stream_tile(const float* source, int64_t pitch) {
  asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2"
               :
               : "r"(source), "r"(pitch), "i"(kNumber)
               : "memory");
}
template <int kNumber>
void store_tile(float* target, int64_t pitch) {  // NOLINT(readability-non-const-parameter)
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)"
               :
               : "r"(target), "r"(pitch), "i"(kNumber)
               : "memory");
}
template <int kNumber>
void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kNumber));
}

/// Makes all eight tiles 16 rows of 64 bytes. It checks on every call, since another library may
/// have reconfigured this thread's tiles.
void configure_tiles() {
  struct alignas(64) Shapes {
    uint8_t palette[16];
    uint16_t bytes[16];
    uint8_t rows[16];
  };
  static constexpr Shapes kWanted{
      {1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  Shapes current;
  asm volatile("sttilecfg %0" : "=m"(current));
  if (std::memcmp(&current, &kWanted, sizeof current) != 0)
    asm volatile("ldtilecfg %0" : : "m"(kWanted));
}

/// Computes kDown x kAcross tiles of C, at most 2 x 2, over all of K. Everything is inlined so that
/// the members stay in registers: a load from the stack could stall behind a tile store.
template <int kTerms, int kDown, int kAcross>
struct Corner {
  const float *a, *b;
  float* c;
  int64_t lda, ldb, ldc;

  [[gnu::always_inline]] void multiply(int64_t steps, const int32_t* places, bool accumulate,
                                       Prefetcher* prefetcher) {
    const float* const first = a;
    start<0>(accumulate), start<1>(accumulate), start<2>(accumulate), start<3>(accumulate);
    for (int64_t step = 0; step < steps; ++step, a += kTerms * kSide, b += kTerms * kTile) {
      if (places != nullptr) a = first + places[step];
      left<0>(0), right<0>(kTerms - 1), add<0, 0>();
      right<1>(kTerms - 1), add<0, 1>();
      left<1>(0), add<1, 0>(), add<1, 1>();
      if constexpr (kTerms == 3) {
        if (prefetcher != nullptr) prefetcher->advance(1);
        // With a0 * b2 done above, add a0 * b1, a1 * b1, a1 * b0, a2 * b0 and a0 * b0. In this
        // order each reloads only one operand. The three products left out amount to about an ulp.
        with_right(1), with_left(1), with_right(0);
        if (prefetcher != nullptr) prefetcher->advance(1);
        with_left(2), with_left(0);
      }
    }
    finish<0>(), finish<1>(), finish<2>(), finish<3>();
  }

  static constexpr bool has(int sum) { return sum / 2 < kDown && sum % 2 < kAcross; }
  float* place(int64_t sum) const { return c + sum / 2 * kSide * ldc + sum % 2 * kSide; }
  template <int kSum>
  [[gnu::always_inline]] void start(bool accumulate) const {
    if (has(kSum)) accumulate ? load_tile<kSum>(place(kSum), ldc) : zero_tile<kSum>();
  }
  template <int kSum>
  [[gnu::always_inline]] void finish() const {
    if (has(kSum)) store_tile<kSum>(place(kSum), ldc);
  }
  template <int kRow>
  [[gnu::always_inline]] void left(int64_t term) const {
    if (kRow < kDown) load_tile<kFirstLeft + kRow>(a + (kRow * lda + term) * kSide, lda);
  }
  /// B is loaded with a streaming hint, so that it does not evict A from the L1 cache.
  template <int kColumn>
  [[gnu::always_inline]] void right(int64_t term) const {
    if (kColumn < kAcross)
      stream_tile<kFirstRight + kColumn>(b + kColumn * ldb + term * kTile, kSide);
  }
  template <int kRow, int kColumn>
  [[gnu::always_inline]] static void add() {
    if (!has(2 * kRow + kColumn)) return;
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(2 * kRow + kColumn), "i"(kFirstLeft + kRow), "i"(kFirstRight + kColumn));
  }
  [[gnu::always_inline]] void with_left(int64_t term) const {
    left<0>(term), add<0, 0>(), add<0, 1>();
    left<1>(term), add<1, 0>(), add<1, 1>();
  }
  [[gnu::always_inline]] void with_right(int64_t term) const {
    right<0>(term), add<0, 0>(), add<1, 0>();
    right<1>(term), add<0, 1>(), add<1, 1>();
  }
};

/// Computes 16 * kDown full rows of C.
template <int kTerms, int kDown>
[[gnu::noinline]] void multiply_rows(const MicrokernelArgs& job, const float* a, const float* b,
                                     float* c, int64_t ldc, int64_t columns) {
  const int64_t steps = ceil_div(job.k, Amx::kDepth);
  const int64_t lda = job.a_row_stride, ldb = job.ldb;
  const bool accumulate = job.accumulate;
  const int32_t* const places = job.a_places.depths;
  Prefetcher* const prefetcher = job.prefetcher;
  for (; columns > kSide; columns -= 2 * kSide, b += 2 * ldb, c += 2 * kSide)
    Corner<kTerms, kDown, 2>{a, b, c, lda, ldb, ldc}.multiply(steps, places, accumulate,
                                                              prefetcher);
  if (columns > 0)
    Corner<kTerms, kDown, 1>{a, b, c, lda, ldb, ldc}.multiply(steps, places, accumulate,
                                                              prefetcher);
}

template <int kTerms>
void multiply_terms(const MicrokernelArgs& job) {
  constexpr int64_t kBoth = 2 * kSide, kWidth = 4 * kBoth;
  configure_tiles();
  if (kTerms == 3 && job.prefetcher != nullptr) {
    // Prefetches and tile loads compete for the same few buffers. With one term the tile loads use
    // them all, so only bf16x3 prefetches, and at most about this many cache lines at a time.
    constexpr int64_t kMostAtOnce = 4;
    const int64_t turns =
        2 * ceil_div(job.m, kBoth) * ceil_div(job.n, kBoth) * ceil_div(job.k, Amx::kDepth);
    job.prefetcher->spread_over(std::max(turns, job.prefetcher->lines() / kMostAtOnce));
  }
  for (int64_t row = 0; row < job.m; row += kBoth) {
    const int64_t rows = std::min(job.m - row, kBoth);
    const auto mc_block = rows > kSide ? multiply_rows<kTerms, 2> : multiply_rows<kTerms, 1>;
    const float* const a = job.a + row * job.a_row_stride;
    float* const c = job.c + row * job.ldc;
    if (rows % kSide == 0) {
      mc_block(job, a, job.b, c, job.ldc, job.n);
      continue;
    }
    // A tile always stores 16 rows, so a partial one goes through a buffer.
    for (int64_t column = 0; column < job.n; column += kWidth) {
      alignas(64) float whole[kBoth * kWidth];
      const int64_t width = std::min(round_up(job.n - column, kSide), kWidth);
      for (int64_t i = 0; job.accumulate && i < rows; ++i)
        std::copy_n(c + i * job.ldc + column, width, whole + i * kWidth);
      mc_block(job, a, job.b + column / kSide * job.ldb, whole, kWidth, width);
      for (int64_t i = 0; i < rows; ++i)
        std::copy_n(whole + i * kWidth, width, c + i * job.ldc + column);
    }
  }
}

}  // namespace

bool has_amx() {
  static const bool is_granted = [] {
    constexpr unsigned kTilesOfBfloat16 = 1U << 24 | 1U << 22;  // CPUID's AMX-TILE and AMX-BF16.
    unsigned a = 0, b = 0, c = 0, d = 0;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) != 0 &&
           (d & kTilesOfBfloat16) == kTilesOfBfloat16 && __builtin_cpu_supports("avx512bf16") &&
           request_amx();
  }();
  return is_granted;
}

void fill_amx(Simd& simd) {
  simd.amx.multiply = [](const MicrokernelArgs& job, int terms) {
    terms == 1 ? multiply_terms<1>(job) : multiply_terms<3>(job);
  };
  // On CPUs with AMX, the AVX-512 bf16 dot product is slower than float32 FMA.
  simd.multiply_pairs = nullptr;
}

}  // namespace onnxgrad::cpu
#else
bool onnxgrad::cpu::has_amx() { return false; }
void onnxgrad::cpu::fill_amx(Simd& /*simd*/) {}
#endif
