// Matrix products of a few rows.
#pragma once

#include "cpu/gemm/gemm.hpp"

namespace onnxgrad::cpu {

std::unique_ptr<Kernel> small_m_kernel(const KernelSpec& spec,
                                       std::unique_ptr<GemmOperands> operands);

}  // namespace onnxgrad::cpu
