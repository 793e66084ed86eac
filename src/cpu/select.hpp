// The one place where the CPU's kernel for a launch is chosen.
#pragma once

#include "cpu/kernels.hpp"

namespace onnxgrad::cpu {

/// If the kernel named `forced` can run the launch, it is taken whatever it costs, unless a
/// specialised kernel comes before it. That is for tests, which also assert what ran.
std::unique_ptr<Kernel> select_kernel(const KernelSpec& spec, std::string_view forced = {});

/// Whether the kernel that this launch will get can compute its first input on the fly.
bool takes_prologue(const ir::Launch& launch);

}  // namespace onnxgrad::cpu
