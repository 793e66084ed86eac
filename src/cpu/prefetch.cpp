// Chooses the prefetch hints for reads and for writes by the CPU's vendor.
#include "cpu/prefetch.hpp"

namespace onnxgrad::cpu {

// On AMD, L2 soon evicts a line that was prefetched only that far, so reads are prefetched into L1.
// Writes ask for exclusive ownership: otherwise the line may stay shared with a core on another
// die, and a store then waits longer than it would for memory.
const std::array<Prefetcher::Hint, 2> Prefetcher::kHints = []() -> std::array<Hint, 2> {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_is("amd")) return {ToL1, ToL1Exclusive};
#endif
  return {ToL2, ToL2};
}();

}  // namespace onnxgrad::cpu
