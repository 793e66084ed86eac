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
unsigned long shuffle_bits(unsigned long value, unsigned gap);
void ldmatrix(unsigned* into, const unsigned short* line, bool transposes);
void mma_tf32(float* sums, const unsigned* a, unsigned b0, unsigned b1);
void mma_bf16(float* sums, const unsigned* a, unsigned b0, unsigned b1);
void mma_f16(float* sums, const unsigned* a, unsigned b0, unsigned b1);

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

template <class T>
static T __shfl_xor_sync(unsigned, T value, unsigned gap) {
  unsigned long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  bits = shuffle_bits(bits, gap);
  __builtin_memcpy(&value, &bits, sizeof(T));
  return value;
}
