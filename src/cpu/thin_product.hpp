// Matrix products of a few rows.
#pragma once

#include "cpu/gemm.hpp"

namespace onnxgrad::cpu {

/// Whether the next kernel suits a MatMul.
bool is_thin(const ir::Step& step, const Operands& operands);
std::unique_ptr<Kernel> thin_kernel(const Setting& setting, std::unique_ptr<Operands> operands);

}  // namespace onnxgrad::cpu
