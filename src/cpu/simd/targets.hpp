// The targets that Highway compiles for, and how the loops get into the Simd table. Each file of
// loops includes itself once for each target, through hwy/foreach_target.h, and exports one Fillers
// array, whose functions set that file's entries of the table.
#pragma once

#include "cpu/simd/simd.hpp"

#define HWY_COMPILE_ALL_ATTAINABLE
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))

/// Each target's version of `function`, in the order of Isa. AMX has none: it extends AVX-512's
/// table.
#define ONNXGRAD_FOR_EACH_ISA(function)                                                  \
  {                                                                                      \
    HWY_CHOOSE_FALLBACK(function), HWY_CHOOSE_NEON(function), HWY_CHOOSE_AVX2(function), \
        HWY_CHOOSE_AVX3(function)                                                        \
  }

namespace onnxgrad::cpu {

using Fillers = std::array<void (*)(Simd&), 4>;
extern const Fillers kMultiply, kNibbles, kSmallM, kBlocks, kRegisterPrograms, kTiles, kRows,
    kMaskedSoftmax, kMaxPool, kDepthwiseRows, kGroups, kWinograd, kAmxPacking;

}  // namespace onnxgrad::cpu
