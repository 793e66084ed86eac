// Matrix products of a few rows.
#pragma once

#include "cpu/gemm/gemm.hpp"

namespace onnxgrad::cpu {

/// Whether the next kernel suits a MatMul.
bool suits_small_m(const ir::Launch& launch, const GemmOperands& operands);
std::unique_ptr<Kernel> small_m_kernel(const KernelSpec& spec,
                                       std::unique_ptr<GemmOperands> operands);

}  // namespace onnxgrad::cpu
