// Counter-based random bits: the same key and counter always give the same ones.
#pragma once

#include <cstdint>

namespace onnxgrad {

constexpr uint64_t kRandomStep = 0x9E3779B97F4A7C15U;

/// SplitMix64's mixing function, for a scalar or a SIMD vector, without its last xor-shift. That
/// would not change the highest 31 bits.
template <class Bits>
[[gnu::always_inline]] constexpr void scramble(Bits& bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBU;
}

/// Output number `counter` of the SplitMix64 generator that starts from `key`.
constexpr uint64_t random_bits(uint64_t key, uint64_t counter) {
  uint64_t bits = key + (counter + 1) * kRandomStep;
  scramble(bits);
  return bits ^ (bits >> 31);
}

}  // namespace onnxgrad
