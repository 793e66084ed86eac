// The number of threads, the instruction set, and the CPU's measured peak rates.
#pragma once

#pragma GCC visibility push(default)
namespace onnxgrad {

/// 0 restores the default, which is the number of cores that the process may use.
void set_threads(int count);
int get_threads();

/// The instruction set that kernels use: "amx", "avx512", "avx2", "neon" or "portable". It is the
/// best that the CPU has, unless the environment variable ONNXGRAD_ISA names another.
const char* instruction_set();

struct Limits {
  double gflops;                // Of fused multiply-adds in float32.
  double gigabytes_per_second;  // Read from and written to main memory.
};
/// Measures the CPU's peak rates with all threads. It takes about a second.
Limits measure_limits();

}  // namespace onnxgrad
#pragma GCC visibility pop
