// The one place where the CPU's kernel for a step is chosen.
#pragma once

#include "cpu/kernels.hpp"

namespace onnxgrad::cpu {

/// If the kernel named `forced` can run the step, it is taken whatever it costs. That is for tests.
std::unique_ptr<Kernel> select_kernel(const KernelSpec& spec, std::string_view forced = {});

/// Whether the kernel that this step will get can compute its first input on the fly.
bool takes_prologue(const ir::Launch& launch);

}  // namespace onnxgrad::cpu
