// What a generated kernel needs to compile for the host.
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

struct Place {
  unsigned x, y;
};
extern "C" {
extern Place threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();

#define ONE(name)       \
  float name##f(float); \
  double name(double);
ONE(fabs) ONE(floor) ONE(ceil) ONE(rint) ONE(sqrt) ONE(exp) ONE(expm1) ONE(log) ONE(log1p);
ONE(tanh) ONE(erf) ONE(sin) ONE(cos) ONE(asin) ONE(acos) ONE(atan) ONE(asinh) ONE(acosh);
#define TWO(name)              \
  float name##f(float, float); \
  double name(double, double);
TWO(fmod) TWO(pow) TWO(fmin);
}

inline unsigned __umulhi(unsigned a, unsigned b) { return 1ULL * a * b >> 32; }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
