// The cache that all blocking is sized for. It is fixed, and not read from the machine, since block
// sizes decide the order of sums, and results must have the same bits wherever an instruction set
// is the same. 1 MiB is the L2 of one core of Zen 4, Zen 5 and Skylake, and half of Sapphire
// Rapids'.
#pragma once

#include <cstdint>

namespace onnxgrad::cpu {

constexpr int64_t kL2Bytes = 1 << 20;

/// That fraction of the L2 cache, in float32 elements.
constexpr int64_t l2_floats(int64_t numerator = 1, int64_t denominator = 1) {
  return kL2Bytes / 4 * numerator / denominator;
}

/// A result of this size is taken to outgrow the last-level cache before it is read again.
constexpr int64_t kBeyondCacheBytes = 8 * kL2Bytes;

}  // namespace onnxgrad::cpu
