// What Intel's matrix unit adds to the table of AVX-512.
#pragma once

#include "cpu/simd/simd.hpp"

namespace onnxgrad::cpu {

/// Asks the system to let this process use it.
bool has_amx();
void fill_amx(Simd& simd);

}  // namespace onnxgrad::cpu
