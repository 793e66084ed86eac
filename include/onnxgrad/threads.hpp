// How many threads do the work.
#pragma once

namespace onnxgrad {

/// 0 restores the default, which is the number of cores that the process may use.
void set_threads(int count);
int get_threads();

/// The instruction set that kernels use: "avx512", "avx2", "neon" or "portable". It is the best
/// that the CPU has, unless the environment variable ONNXGRAD_ISA names another.
const char* instruction_set();

}  // namespace onnxgrad
