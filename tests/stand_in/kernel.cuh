// What a generated kernel needs to compile for the host.
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static
#define __grid_constant__

struct Place {
  unsigned x, y, z;
};
extern "C" {
extern Place threadIdx, blockIdx, blockDim, gridDim;
extern char* block_memory;
void __syncthreads();

#define ONE(name)       \
  float name##f(float); \
  double name(double);
ONE(fabs) ONE(floor) ONE(ceil) ONE(rint) ONE(sqrt) ONE(exp) ONE(expm1) ONE(log) ONE(log1p);
ONE(tanh) ONE(erf) ONE(sin) ONE(cos) ONE(asin) ONE(acos) ONE(atan) ONE(asinh) ONE(acosh);
#define TWO(name)              \
  float name##f(float, float); \
  double name(double, double);
TWO(fmod) TWO(pow) TWO(fmin) TWO(fmax);
}

inline void* __cvta_global_to_generic(long long address) {
  return __builtin_bit_cast(void*, address);
}
inline void __threadfence() {}
inline unsigned atomicInc(unsigned* place, unsigned last) {
  const unsigned old = *place;
  *place = old >= last ? 0 : old + 1;
  return old;
}
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ULL * a * b >> 32; }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline float __expf(float x) { return expf(x); }
inline float fmaf(float a, float b, float c) { return float(double(a) * b + c); }

inline unsigned to_bfloat16(float x) {
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline char* shared_memory() { return block_memory; }

// The instructions of a warp, after the manual of PTX. All threads of the block must call them.
inline unsigned own_thread() { return threadIdx.y * blockDim.x + threadIdx.x; }
inline unsigned own_lane() { return own_thread() % 32; }

/// What each lane of this warp has given. There are two buffers, so one barrier is enough.
template <class T>
static const T* of_warp(const T& value) {
  static T values[2][256];
  static volatile unsigned turns[256], size;
  if (size != blockDim.x * blockDim.y) {
    size = blockDim.x * blockDim.y;
    for (unsigned i = 0; i < 256; ++i) turns[i] = 0;
  }
  T* const all = values[turns[own_thread()]++ % 2];
  all[own_thread()] = value;
  __syncthreads();
  return all + own_thread() / 32 * 32;
}

template <class T>
static T __shfl_xor_sync(unsigned, T value, unsigned gap) {
  if (gap >= 32 || gap >= blockDim.x * blockDim.y) __builtin_trap();
  return of_warp(value)[own_lane() ^ gap];
}

static void ldmatrix(unsigned (&into)[4], const unsigned short* line, bool transposes) {
  if (reinterpret_cast<unsigned long>(line) % 16 != 0) __builtin_trap();
  const unsigned short* const* lines = of_warp(line);
  const unsigned row = own_lane() / 4, column = own_lane() % 4 * 2;
  for (int i = 0; i < 4; ++i, lines += 8) {
    into[i] = transposes ? lines[column][row] | unsigned(lines[column + 1][row]) << 16
                         : lines[row][column] | unsigned(lines[row][column + 1]) << 16;
  }
}

inline float from_float16(unsigned bits) {
  const unsigned size = (bits & 0x7FFF) << 13;
  const float value =
      size >= 0x1F << 23 ? __uint_as_float(size | 0x7F800000) : __uint_as_float(size) * 0x1p112F;
  return bits & 0x8000 ? -value : value;
}

enum class Operands { Tf32, Brain, Half };

/// Of each register, TF32 reads the high 19 bits, and the 16-bit types both halves.
static void mma(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, Operands type) {
  struct Given {
    unsigned a[4], b[2];
  };
  const Given* const lanes = of_warp(Given{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  const unsigned mask = type == Operands::Tf32 ? 0xFFFFE000 : 0xFFFF0000, lane = own_lane();
  for (unsigned i = 0; i < 4; ++i) {
    for (unsigned k = 0; k < 8; ++k) {
      const unsigned x = lanes[lane / 4 * 4 + k % 4].a[k / 4 * 2 + i / 2];
      const unsigned y = lanes[(lane % 4 * 2 + i % 2) * 4 + k % 4].b[k / 4];
      if (type == Operands::Half) {
        sums[i] +=
            from_float16(x >> 16) * from_float16(y >> 16) + from_float16(x) * from_float16(y);
        continue;
      }
      sums[i] += __uint_as_float(x & mask) * __uint_as_float(y & mask);
      if (type == Operands::Brain) sums[i] += __uint_as_float(x << 16) * __uint_as_float(y << 16);
    }
  }
}
#define mma_tf32(...) mma(__VA_ARGS__, Operands::Tf32)
#define mma_bf16(...) mma(__VA_ARGS__, Operands::Brain)
#define mma_f16(...) mma(__VA_ARGS__, Operands::Half)
