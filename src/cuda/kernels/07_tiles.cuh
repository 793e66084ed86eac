// Warp-level tensor core GEMMs (mma.sync) on tiles in shared memory, which hold float32 or the bits
// of bfloat16 or float16.
//
// Accumulators are 16x8 fragments. In each, lane l holds columns 2 * (l % 4) and the next, of
// row l / 4 in elements 0 and 1, and of row l / 4 + 8 in elements 2 and 3.

using Sums = float[4];
using Registers = unsigned[4];

#ifdef __CUDA_ARCH__
#define MULTIPLY(form)                                                                            \
  asm("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
DEVICE void mma_tf32(Sums& sums, const Registers& a, unsigned b0, unsigned b1) {
  MULTIPLY("m16n8k8.row.col.f32.tf32.tf32.f32");
}
DEVICE void mma_bf16(Sums& sums, const Registers& a, unsigned b0, unsigned b1) {
  MULTIPLY("m16n8k16.row.col.f32.bf16.bf16.f32");
}
DEVICE void mma_f16(Sums& sums, const Registers& a, unsigned b0, unsigned b1) {
  MULTIPLY("m16n8k16.row.col.f32.f16.f16.f32");
}

#define LOAD_MATRICES(how)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(into[0]), "=r"(into[1]), "=r"(into[2]), "=r"(into[3])              \
               : "r"(unsigned(__cvta_generic_to_shared(line)))                           \
               : "memory")
/// Loads four 8x8 matrices. Each thread passes the address of one of their rows.
DEVICE void ldmatrix(Registers& into, const unsigned short* line, bool transposes) {
  if (transposes) LOAD_MATRICES(".trans");
  if (!transposes) LOAD_MATRICES("");
}
#endif

/// Float32 values, each as the sum of two TF32 values, which together have 22 bits.
template <int kCount>
struct Halves {
  unsigned high[kCount], low[kCount];

  DEVICE explicit Halves(const float (&x)[kCount]) {
    UNROLLED(i, kCount) {
      high[i] = __float_as_uint(x[i]) & 0xFFFFE000;
      low[i] = __float_as_uint(x[i] - __uint_as_float(high[i]));
    }
  }
};

/// C[16, 8] += A[16, 8] * B[8, 8] as 3xTF32. Tensor cores accumulate with rounding towards zero, so
/// the running sum is added outside them.
DEVICE void multiply(Sums& sums, const Halves<4>& a, float b0, float b1) {
  const Halves<2> b({b0, b1});
  Sums own = {};
  mma_tf32(own, a.low, b.high[0], b.high[1]);
  mma_tf32(own, a.high, b.low[0], b.low[1]);
  // An infinite operand makes these terms NaN. Make them finite, so the high halves decide.
  UNROLLED(i, 4) own[i] = fmaxf(own[i], -3.4e38F);
  mma_tf32(own, a.high, b.high[0], b.high[1]);
  UNROLLED(i, 4) sums[i] += own[i];
}

/// C[16, 16] += A[16, 16] * B[16, 16] in a 16-bit type. Each thread points to 8 contiguous elements
/// of B, which run along K if `is_along_depth`.
template <class Type>
DEVICE void multiply(Sums* sums, const Registers& a, const unsigned short* line,
                     bool is_along_depth) {
  Registers b;
  ldmatrix(b, line, !is_along_depth);
  UNROLLED(i, 2) {
    if constexpr (kIsBrain<Type>) {
      mma_bf16(sums[i], a, b[2 * i], b[2 * i + 1]);
    } else {
      mma_f16(sums[i], a, b[2 * i], b[2 * i + 1]);
    }
  }
}

/// sums[16, 64] += a[16, kWidth] * b[64, kWidth]^T
template <class Type, int kWidth, class T, int kPitch>
DEVICE void add_row_products(float (&sums)[8][4], const T (*a)[kPitch], const T (*b)[kPitch]) {
  const int lane = threadIdx.x, quad = lane / 4;
  if constexpr (sizeof(T) == 4) {
#pragma unroll 1
    for (int k = lane % 4; k < kWidth; k += 8) {
      const Halves<4> left({a[quad][k], a[quad + 8][k], a[quad][k + 4], a[quad + 8][k + 4]});
      UNROLLED(n, 8) multiply(sums[n], left, b[8 * n + quad][k], b[8 * n + quad][k + 4]);
    }
  } else {
    UNROLLED(k, kWidth / 16) {
      Registers left;
      ldmatrix(left, &a[lane % 16][16 * k + lane / 16 * 8], false);
      UNROLLED(n, 4)
      multiply<Type>(sums + 2 * n, left, &b[16 * n + lane / 16 * 8 + lane % 8][16 * k + (lane & 8)],
                     true);
    }
  }
}

/// sums[16, kWidth] += weights[16, 64] * rows[64, kWidth], with `weights` in accumulator layout.
template <class Type, int kWidth, class T, int kPitch>
DEVICE void add_mixed_rows(float (&sums)[kWidth / 8][4], const float (&weights)[8][4],
                           const T (*rows)[kPitch]) {
  const int lane = threadIdx.x;
  if constexpr (sizeof(T) == 4) {
    // K is permuted to match the accumulator layout, so no shuffle is needed.
    UNROLLED(k, 8) {
      const Halves<4> left({weights[k][0], weights[k][2], weights[k][1], weights[k][3]});
      const T(*pair)[kPitch] = rows + 8 * k + lane % 4 * 2;
      UNROLLED(n, kWidth / 8)
      multiply(sums[n], left, pair[0][8 * n + lane / 4], pair[1][8 * n + lane / 4]);
    }
  } else {
    // In float16, the weights are the sum of two parts, since ONNX's tests ask for all of its 11
    // bits.
    UNROLLED(k, 4) UNROLLED(part, kIsBrain<Type> ? 1 : 2) {
      Registers left;
      UNROLLED(i, 4) {
        const float* two = weights[2 * k + i / 2] + i % 2 * 2;
        const auto own = [&](float x) { return part == 0 ? x : x - Type::read(Type::write(x)); };
        left[i] = Type::write_two(own(two[0]), own(two[1]));
      }
      UNROLLED(n, kWidth / 16)
      multiply<Type>(sums + 2 * n, left, &rows[16 * k + lane % 16][16 * n + lane / 16 * 8], false);
    }
  }
}
