// Small-M GEMM: C[M, N] = A[M, K] * B[K, N] for a few rows, where packing B would take longer than
// multiplying by it. B is read once, in place: as rows that are scaled and added to C, or in dot
// products if it is stored transposed.
#pragma once

#include "cpu/gemm/gemm.hpp"

namespace onnxgrad::cpu {

std::unique_ptr<Kernel> small_m_kernel(const KernelSpec& spec,
                                       std::unique_ptr<GemmOperands> operands);

}  // namespace onnxgrad::cpu
