// Which hints suit the CPU.
#include "cpu/prefetch.hpp"

namespace onnxgrad::cpu {

// AMD's second-level cache soon drops a line that was fetched no further. And a line that is only
// fetched may stay shared with a core on another die, for which a store then waits longer than for
// memory.
const std::array<Prefetcher::Hint, 2> Prefetcher::kHints = []() -> std::array<Hint, 2> {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_is("amd")) return {Near, Alone};
#endif
  return {Far, Far};
}();

}  // namespace onnxgrad::cpu
