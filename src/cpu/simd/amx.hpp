// Detecting Intel AMX, and adding its GEMM microkernel to a copy of the AVX-512 table.
#pragma once

#include "cpu/simd/simd.hpp"

namespace onnxgrad::cpu {

/// Whether the CPU has AMX-BF16 and this process may use it. The first call asks the operating
/// system for permission.
bool has_amx();
void fill_amx(Simd& simd);

}  // namespace onnxgrad::cpu
